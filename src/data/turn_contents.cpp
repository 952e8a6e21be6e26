#include "data/turn_contents.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "base/ascii.h"
#include "text/unicode.h"

namespace preftune::data {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// Where `piece` ends in `text`. A template may change the spaces between words, as it does to CR LF.
size_t end_of(std::string_view text, std::string_view piece) {
  if (const size_t at = text.find(piece); at != kNowhere) return at + piece.size();
  size_t end = 0;
  for (piece = trimmed(piece); !piece.empty();) {
    const std::string_view word = piece.substr(0, piece.find_first_of(" \t\r\n"));
    const size_t at = text.find(word, end);
    if (at == kNowhere) return kNowhere;
    end = at + word.size();
    piece = trimmed(piece.substr(word.size()));
  }
  return end;
}

// Its first run of letters and digits, which no way of quoting changes.
std::string_view first_word(std::string_view text) {
  const auto is_plain = [](unsigned char letter) { return letter < 128 && std::isalnum(letter) != 0; };
  const auto* const begin = std::ranges::find_if(text, is_plain);
  return {begin, std::find_if_not(begin, text.end(), is_plain)};
}

}  // namespace

std::string_view stripped(std::string_view text) {
  const auto is_space = [](char32_t letter) {
    return text::is_whitespace(letter) || (letter >= 0x1C && letter <= 0x1F);
  };
  return text::trim_back(text::trim_front(text, is_space), is_space);
}

std::pair<std::string_view, std::string_view> split_reasoning(std::string_view text) {
  size_t end = 0;
  for (const ReasoningTags& tags : kReasoningTags) {
    if (const size_t tag = text.rfind(tags.end); tag != kNowhere)
      end = std::max(end, std::min(text.find_first_not_of(" \r\n", tag + tags.end.size()), text.size()));
  }
  return {text.substr(0, end), text.substr(end)};
}

bool TurnSearch::find(std::string_view piece) {
  const size_t end = end_of(turn_, stripped(piece));
  if (end == kNowhere) return false;
  if (turn_.size() - end < rest_.size()) rest_ = turn_.substr(end);
  return true;
}

bool TurnSearch::find(const ToolCall& call) {
  const size_t name = turn_.find(call.name);
  if (name == kNowhere) return false;
  const bool has_all = find(call.name) && std::ranges::all_of(call.arguments.items(), [&](const auto& argument) {
                         const nlohmann::ordered_json& value = argument.value();
                         return find(first_word(argument.key())) &&
                                (!value.is_string() || find(first_word(value.get_ref<const std::string&>())));
                       });
  turn_.remove_prefix(name + call.name.size());
  return has_all;
}

std::string TurnSearch::lacks(const Turn& turn) {
  turn_ = rest_;
  auto [thought, answer] =
      turn.is_assistant() ? split_reasoning(turn.text) : std::pair{"", std::string_view(turn.text)};
  for (const ReasoningTags& tags : kReasoningTags) {
    thought = stripped(thought.substr(0, thought.rfind(tags.end)));
    if (thought.starts_with(tags.begin)) thought.remove_prefix(tags.begin.size());
  }
  if (!find(turn.reasoning) || !find(thought)) return "its reasoning";
  if (!find(answer)) return "its text";
  for (size_t i = 0; i < turn.calls.size(); ++i) {
    if (!find(turn.calls[i])) return turn.calls.size() == 1 ? "its tool call" : fmt::format("its tool call {}", i + 1);
  }
  return "";
}

}  // namespace preftune::data
