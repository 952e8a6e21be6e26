#include "data/assistant_turns.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"

namespace preftune {
namespace {

using Json = nlohmann::ordered_json;

int64_t shared_bytes(std::string_view a, std::string_view b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

class TurnFinder {
 public:
  TurnFinder(const ChatTemplate& chat_template, const Json& messages, const Json& variables)
      : template_(chat_template),
        messages_(messages),
        variables_(variables),
        whole_(render(messages, messages.size(), false)) {}

  // What the turn adds to the text, if the template only ever adds.
  std::optional<Range> by_prefixes(size_t turn) const {
    if (turn == 0) return std::nullopt;
    const std::string before = render(messages_, turn, true);
    const std::string after = render(messages_, turn + 1, false);
    if (!whole_.starts_with(after) || !after.starts_with(before)) return std::nullopt;
    return Range{std::ssize(before), std::ssize(after)};
  }

  // Some templates treat the last turn apart: they keep only its reasoning, or move the system message there. Then a
  // marker in place of the content shows where the turn begins. It ends with what follows the marker both in the whole
  // conversation and in one that stops there.
  std::optional<Range> by_marker(size_t turn) const {
    constexpr std::string_view kMarker = "TheContentOfThisTurn";
    Json marked = messages_;
    marked[turn]["content"] = kMarker;
    const std::string all = render(marked, marked.size(), false);
    const std::string stopped = render(marked, turn + 1, false);
    const size_t in_all = all.find(kMarker);
    const size_t in_stopped = stopped.find(kMarker);
    if (in_all == std::string::npos || in_stopped == std::string::npos) return std::nullopt;
    const std::string rest = all.substr(in_all + shared_bytes(all.substr(in_all), stopped.substr(in_stopped)));
    if (!whole_.ends_with(rest)) return std::nullopt;
    const int64_t end = std::ssize(whole_) - std::ssize(rest);
    return Range{std::min(shared_bytes(whole_, all.substr(0, in_all)), end), end};
  }

 private:
  std::string render(const Json& messages, size_t count, bool add_generation_prompt) const {
    const Json first(messages.begin(), messages.begin() + static_cast<int64_t>(count));
    return template_.render(first, add_generation_prompt, variables_);
  }

  const ChatTemplate& template_;
  const Json& messages_;
  const Json& variables_;
  std::string whole_;
};

}  // namespace

std::vector<Range> assistant_bytes(const ChatTemplate& chat_template, const Json& messages, const Json& variables) {
  std::vector<Range> found;
  if (chat_template.has_generation_blocks()) {
    chat_template.render(messages, false, variables, &found);
    return found;
  }
  const TurnFinder finder(chat_template, messages, variables);
  for (size_t turn = 0; turn < messages.size(); ++turn) {
    if (messages[turn]["role"] != "assistant") continue;
    std::optional<Range> bytes = finder.by_prefixes(turn);
    if (!bytes) bytes = finder.by_marker(turn);
    if (!bytes) {
      throw InputError(
          "assistant_only_loss cannot find message {} in the chat template's text (mark the assistant's text there "
          "with "
          "generation blocks)",
          turn + 1);
    }
    found.push_back(*bytes);
  }
  return found;
}

}  // namespace preftune
