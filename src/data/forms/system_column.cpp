#include "data/forms/system_column.h"

#include <algorithm>

#include "base/ascii.h"
#include "data/cells.h"
#include "data/columns.h"
#include "data/forms/messages.h"
#include "data/forms/plain_prompt.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

// The strings and conversations that a row is made of.
struct RecordTexts {
  RecordTexts(Json& record, const FormTarget& target) {
    const auto add = [&](std::string_view name) {
      if (has_column(record, name)) others.push_back(find_column(record, name));
    };
    const std::string_view whole = whole_text_column(record, target.text_field);
    if (target.shape == RowShape::kCompletion && !whole.empty()) {
      add(whole);
      return;
    }
    if (has_column(record, "prompt")) prompt = find_column(record, "prompt");
    if (target.shape == RowShape::kPrompt && prompt != nullptr) return;
    for (const std::string_view name : {"chosen", "rejected", "completion"}) add(name);
    if (Json* replies = find_column(record, replies_column(record)); replies != nullptr && replies->is_array()) {
      for (Json& reply : *replies) others.push_back(&reply);
    }
    answers_are_whole = !others.empty() && is_whole(others.front());
    for (const std::string_view name : {"messages", "text"}) add(name);
  }

  static bool is_whole(const Json* text) { return text->is_array() && !opens_with(*text, "assistant"); }

  // Those at whose start a system message belongs.
  std::vector<Json*> openings() const {
    std::vector<Json*> found;
    if (prompt != nullptr) found.push_back(prompt);
    for (Json* text : others) {
      if (is_whole(text) || (prompt == nullptr && text->is_string())) found.push_back(text);
    }
    return found;
  }

  Json* prompt = nullptr;
  std::vector<Json*> others;
  bool answers_are_whole = false;
};

// A text that was put through a template sets its system message apart, by line ends or by markup. The same words
// inside a question are no system message.
bool holds_system(std::string_view text, std::string_view system) {
  constexpr std::string_view kLabel = "system:";
  const auto is_among = [](char letter, std::string_view letters) { return letters.find(letter) != letters.npos; };
  for (size_t at = text.find(system); at != text.npos; at = text.find(system, at + system.size())) {
    const size_t before = text.substr(0, at).find_last_not_of(' ');
    const size_t after = text.find_first_not_of(' ', at + system.size());
    const bool opens =
        before == text.npos || is_among(text[before], "\n>]") ||
        (before >= kLabel.size() - 1 && same_word(text.substr(before + 1 - kLabel.size(), kLabel.size()), kLabel));
    const bool closes = after == text.npos || is_among(text[after], "\r\n<[");
    if (opens && (closes || is_among(system.back(), ".!?"))) return true;
  }
  return false;
}

// A string that no template or format has written.
bool is_bare(const Json& prompt, const FormTarget& target) {
  return prompt.is_string() && !target.has_format && !is_transcript(prompt) &&
         !is_formatted(prompt.get_ref<const std::string&>());
}

void make_conversations(const Json& system, const RecordTexts& texts, const FormTarget& target) {
  if (texts.prompt != nullptr && !texts.answers_are_whole) {
    // In a transcript, a space follows the assistant's label.
    for (Json* answer : texts.others) {
      if (answer->is_string() && is_transcript(*texts.prompt))
        *answer = std::string(trimmed(answer->get_ref<const std::string&>()));
    }
    transcript_to_turns(*texts.prompt);
    if (texts.prompt->is_string()) *texts.prompt = Json::array({message("user", std::move(*texts.prompt))});
  }
  for (Json* turns : texts.openings()) {
    if (RecordTexts::is_whole(turns)) *turns = with_system(system, std::move(*turns), target);
  }
}

}  // namespace

void make_conversations(Json& record, const FormTarget& target) {
  const RecordTexts texts(record, target);
  if (texts.prompt == nullptr && target.shape != RowShape::kCompletion) {
    for (Json* text : texts.others) transcript_to_turns(*text);
  }
  make_conversations(column(record, "system"), texts, target);
}

void add_system(Json& record, const FormTarget& target) {
  const Json* const found = find_column(record, "system");
  if (found == nullptr || !(found->is_string() || found->is_null())) return;
  const Json& given = *found;
  const RecordTexts texts(record, target);
  if (is_blank(given)) {
    // The other rows of such a data set have a message, and all must be written in one way.
    if (target.has_template && texts.prompt != nullptr && is_bare(*texts.prompt, target))
      make_conversations(given, texts, target);
    return;
  }
  const auto& system = given.get_ref<const std::string&>();
  const std::vector<Json*> openings = texts.openings();
  const auto has_it = [&](const Json* text) {
    const Json& first = text->is_array() && !text->empty() ? column(text->front(), "content") : *text;
    return first.is_string() && holds_system(first.get_ref<const std::string&>(), trimmed(system));
  };
  if (std::ranges::any_of(openings, has_it)) return;
  const bool has_question = texts.prompt != nullptr && (is_bare(*texts.prompt, target) || texts.prompt->is_array() ||
                                                        std::ranges::any_of(texts.others, &Json::is_array));
  if (target.has_template && (has_question || std::ranges::any_of(openings, RecordTexts::is_whole)))
    return make_conversations(given, texts, target);
  for (Json* text : openings) {
    if (text->is_string()) text->get_ref<std::string&>().insert(0, system + "\n\n");
  }
}

}  // namespace preftune::data
