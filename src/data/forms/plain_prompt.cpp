#include "data/forms/plain_prompt.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/ascii.h"
#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"
#include "data/forms/messages.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

std::string_view words_in(const Json& record, std::string_view name) {
  const Json& value = column(record, name);
  return value.is_string() ? trimmed(value.get_ref<const std::string&>()) : "";
}

bool holds_all(std::string_view text, const Json& part) {
  return text.find(trimmed(part.get_ref<const std::string&>())) != text.npos;
}

Json list_in(const Json& value) { return value.is_array() ? value : structure_in(value); }

bool is_exchange(const Json& item) {
  return item.is_array() && item.size() == 2 && item[0].is_string() && item[1].is_string();
}

// What follows these parts, if the text holds them in this order.
std::optional<std::string_view> after_parts(std::string_view text, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    const size_t at = text.find(part);
    if (at == text.npos) return std::nullopt;
    text.remove_prefix(at + part.size());
  }
  return text;
}

// Whether the prompt holds the question, and then the answer, and then a new line.
bool retells(std::string_view prompt, const Json& exchange) {
  return after_parts(prompt, {trimmed(exchange[0].get_ref<const std::string&>()),
                              trimmed(exchange[1].get_ref<const std::string&>()), "\n"})
      .has_value();
}

// Some data sets call the whole text "prompt". A mark such as an EOS token may end it.
bool shows_output(const Json& record) {
  if (words_in(record, "instruction").empty() || words_in(record, "output").empty()) return false;
  const auto rest =
      after_parts(words_in(record, "prompt"), {words_in(record, "instruction"), words_in(record, "input")});
  const size_t at = rest ? rest->rfind(words_in(record, "output")) : std::string_view::npos;
  if (!rest || at == std::string_view::npos) return false;
  const std::string_view mark = trimmed(rest->substr(at + words_in(record, "output").size()));
  return mark.empty() || mark == "### End" || (mark.starts_with('<') && mark.ends_with('>'));
}

}  // namespace

void append_missing(std::string& text, const Json& more) {
  if (!more.is_string() || !holds_all(text, more)) append_paragraphs(text, more);
}

void append_paragraphs(std::string& text, const Json& more) {
  if (more.is_string() && !is_blank(more)) text += "\n\n" + more.get<std::string>();
  if (!more.is_array() || !std::all_of(more.begin(), more.end(), std::mem_fn(&Json::is_string))) return;
  for (const Json& paragraph : more) append_paragraphs(text, paragraph);
}

Json behind_history(const Json& record, const std::string& question) {
  Json turns = Json::array();
  for (const Json& exchange : list_in(column(record, "history"))) {
    if (!is_exchange(exchange))
      throw InputError("each item of \"history\" must list two strings: a question and its answer");
    turns.push_back(message("user", exchange[0]));
    turns.push_back(message("assistant", exchange[1]));
  }
  turns.push_back(message("user", question));
  return turns;
}

bool is_formatted(std::string_view prompt) {
  const std::string text = lower_case(trimmed(prompt));
  const auto holds = [&](const char* mark) { return text.find(mark) != text.npos; };
  return std::ranges::any_of(std::array{"<|", "<\xEF\xBD\x9C", "[inst]", "<start_of_turn>"}, holds) ||
         text.ends_with("assistant:") || text.ends_with("### response:");
}

void complete_plain_prompt(Json& record, const ColumnMapping& mapping, const FormTarget& target) {
  if (!column(record, "prompt").is_string() || target.has_format) return;
  Json& prompt = *find_column(record, "prompt");
  const bool has_our_answers = has_column(record, "completion") || suits(record, RowShape::kRanking, "");
  const bool is_alpacas = !mapping.columns.contains("prompt") && has_column(record, "output") && !has_our_answers;
  if (is_alpacas && shows_output(record)) {
    prompt = nullptr;
    return;
  }
  auto& text = prompt.get_ref<std::string&>();
  // Where answers are sampled, an input and an output may be a test for a reward program.
  const bool needs_input = is_alpacas && words_in(record, "instruction").empty() && target.shape != RowShape::kPrompt;
  if (needs_input || mapping.columns.contains("input")) append_missing(text, column(record, "input"));

  const Json* const given = find_column(record, "history");
  if (given == nullptr) return;
  const Json history = is_blank(*given) ? Json::array() : list_in(*given);
  if (!history.is_array() || !std::all_of(history.begin(), history.end(), is_exchange)) return;
  if (is_formatted(text) || is_transcript(prompt) || (!history.empty() && retells(text, history.back()))) return;
  Json turns = behind_history(record, text);
  if (!answers_hold(record, turns)) prompt = prompt_of(nullptr, std::move(turns), target);
}

}  // namespace preftune::data
