#include "data/forms/form.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"
#include "data/forms/messages.h"

namespace preftune::data {

using Json = nlohmann::ordered_json;

namespace {

// An answer may well repeat a greeting or a name. A question in a prompt stands behind a label, or opens the text and
// is unmistakable.
bool stands_as_question(std::string_view text, size_t at, std::string_view question) {
  constexpr size_t kUnmistakableBytes = 40;
  const std::string_view before = trimmed(text.substr(0, at));
  if (question.size() >= kUnmistakableBytes) return true;
  if (!before.empty()) return std::string_view(":>]").find(before.back()) != text.npos || text[at - 1] == '\n';
  return question.ends_with('?') || text.substr(at + question.size()).starts_with('\n');
}

// Each paragraph counts by itself, since a template may set an instruction and its input apart.
bool quotes(std::string_view text, const Json& turn) {
  const Json& content = column(turn, "content");
  if (column(turn, "role") == "system") return true;
  if (!content.is_string() || is_blank(content)) return false;
  std::string_view rest = trimmed(content.get_ref<const std::string&>());
  for (bool is_first = true;; is_first = false) {
    const size_t end = rest.find("\n\n");
    const std::string_view paragraph = trimmed(rest.substr(0, end));
    const size_t at = text.find(paragraph);
    if (at == text.npos || (is_first && !stands_as_question(text, at, paragraph))) return false;
    if (end == rest.npos) return true;
    rest.remove_prefix(end + 2);
  }
}

// The string that the conversation opens with, perhaps as a part. Null unless the user says one.
Json* first_text_of_user(Json& turns) {
  Json* text = opens_with(turns, "user") ? find_column(turns[0], "content") : nullptr;
  if (text != nullptr && text->is_array() && !text->empty()) text = find_column(text->front(), "text");
  return text != nullptr && text->is_string() ? text : nullptr;
}

}  // namespace

Json with_system(const Json& system, Json turns, const FormTarget& target) {
  if (is_blank(system) || opens_with(turns, "system")) return turns;
  if (!system.is_string()) throw InputError("\"system\" is of type {}, where a string is needed", system.type_name());
  if (Json* const first = target.takes_system ? nullptr : first_text_of_user(turns)) {
    const std::string opening = system.get<std::string>() + "\n\n";
    auto& content = first->get_ref<std::string&>();
    if (!content.starts_with(opening)) content.insert(0, opening);
  } else {
    turns.insert(turns.begin(), message("system", system));
  }
  return turns;
}

Json prompt_of(const Json& system, Json turns, const FormTarget& target) {
  turns = with_system(system, std::move(turns), target);
  if (target.has_template) return turns;
  std::string text;
  for (const Json& turn : turns) text += turn["content"].get_ref<const std::string&>() + "\n\n";
  return text;
}

bool answers_hold(const Json& record, const Json& turns) {
  const auto holds = [&](const Json& answer) {
    if (!answer.is_string()) return answer.is_array() && !opens_with(answer, "assistant");
    const auto& text = answer.get_ref<const std::string&>();
    return std::all_of(turns.begin(), turns.end(), [&](const Json& turn) { return quotes(text, turn); });
  };
  const Json& replies = column(record, replies_column(record));
  const bool is_ranking = replies.is_array() && !replies.empty();
  const Json& first = is_ranking ? replies.front() : column(record, "chosen");
  const Json& last = is_ranking ? replies.back() : column(record, "rejected");
  if (!first.is_string() || !last.is_string()) return holds(first);
  // An answer may well quote a short question. A prompt is also the same in both up to there.
  const auto& text = first.get_ref<const std::string&>();
  const auto end = std::ranges::mismatch(text, last.get_ref<const std::string&>()).in1;
  return holds(std::string(text.begin(), end));
}

Adapted one_record(std::string form, Json& record) {
  Adapted adapted{.form = std::move(form)};
  adapted.records.push_back(std::move(record));
  return adapted;
}

}  // namespace preftune::data
