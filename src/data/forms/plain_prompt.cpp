#include "data/forms/plain_prompt.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/ascii.h"
#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"
#include "data/forms/messages.h"
#include "data/left_out.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

std::string_view words_in(const Json& record, std::string_view name) {
  const Json& value = column(record, name);
  return value.is_string() ? trimmed(value.get_ref<const std::string&>()) : "";
}

Json list_in(const Json& value) { return value.is_array() ? value : structure_in(value); }

bool is_exchange(const Json& item) {
  return item.is_array() && item.size() == 2 && item[0].is_string() && item[1].is_string();
}

// Some data sets call the whole text "prompt".
bool shows_output(const Json& record) {
  if (words_in(record, "instruction").empty() || words_in(record, "output").empty()) return false;
  std::string_view rest = words_in(record, "prompt");
  for (const std::string_view asked : {words_in(record, "instruction"), words_in(record, "input")}) {
    const size_t at = rest.find(asked);
    if (at == rest.npos) return false;
    rest.remove_prefix(at + asked.size());
  }
  return rest.ends_with(words_in(record, "output"));
}

}  // namespace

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
  const std::string text = lower_case(std::string(trimmed(prompt)));
  const auto holds = [&](const char* mark) { return text.find(mark) != text.npos; };
  return std::ranges::any_of(std::array{"<|", "<\xEF\xBD\x9C", "[inst]", "<start_of_turn>"}, holds) ||
         text.ends_with("assistant:") || text.ends_with("response:");
}

void complete_plain_prompt(Json& record, const ColumnMapping& mapping, const FormTarget& target) {
  if (!column(record, "prompt").is_string() || mapping.formats.contains("prompt")) return;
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
  if (const Json& input = column(record, "input");
      (needs_input || mapping.columns.contains("input")) && lacks(text, input))
    append_paragraphs(text, input);

  const Json history = list_in(column(record, "history"));
  if (!history.is_array() || !std::all_of(history.begin(), history.end(), is_exchange)) return;
  const bool is_told = !history.empty() && !lacks(text, history.back()[0]) && !lacks(text, history.back()[1]);
  if (is_told || is_formatted(text)) return;
  Json turns = behind_history(record, text);
  if (!answers_hold(record, turns)) prompt = prompt_of(nullptr, std::move(turns), target);
}

}  // namespace preftune::data
