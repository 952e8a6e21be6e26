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

// Each paragraph counts by itself, since a template may set an instruction and its input apart. An answer may well open
// with the question's one word, such as a greeting, so that counts only behind a label.
bool quotes(std::string_view text, const Json& turn) {
  const Json& content = column(turn, "content");
  if (column(turn, "role") == "system") return true;
  if (!content.is_string() || is_blank(content)) return false;
  std::string_view rest = trimmed(content.get_ref<const std::string&>());
  if (rest.find_first_of(" \n.!?:") == rest.npos && trimmed(text).starts_with(rest) && rest.size() < 16) return false;
  for (size_t end = 0; end != rest.npos;) {
    end = rest.find("\n\n");
    if (text.find(trimmed(rest.substr(0, end))) == text.npos) return false;
    if (end != rest.npos) rest.remove_prefix(end + 2);
  }
  return true;
}

}  // namespace

Json with_system(const Json& system, Json turns, const FormTarget& target) {
  if (is_blank(system) || opens_with(turns, "system")) return turns;
  if (!system.is_string()) throw InputError("\"system\" is of type {}, where a string is needed", system.type_name());
  if (!target.takes_system && opens_with(turns, "user") && turns[0]["content"].is_string()) {
    const std::string opening = system.get<std::string>() + "\n\n";
    auto& content = turns[0]["content"].get_ref<std::string&>();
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
