// Records that hold the user's turn in a column of its own: Orca's, Argilla's, Alpaca's, GSM8K's and WebGPT's.
#include <algorithm>
#include <array>

#include "base/ascii.h"
#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"
#include "data/forms/form.h"
#include "data/forms/messages.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;
using Names = std::initializer_list<std::string_view>;

// The first of these columns that holds a string, or null.
const Json* first_string(const Json& record, Names names) {
  for (const std::string_view name : names) {
    if (const Json& value = column(record, name); value.is_string()) return &value;
  }
  return nullptr;
}

const Json* find_question(const Json& record) {
  if (has_column(record, "prompt")) return nullptr;
  return first_string(record, {"instruction", "question", "query", "problem", "input"});
}

// Where the answers are, if not under our names.
struct Layout {
  std::string_view form;
  std::array<std::string_view, 2> theirs;
  std::array<std::string_view, 2> ours;
};

constexpr auto kLayouts = std::to_array<Layout>({
    {"Argilla's pairs", {"chosen_response", "rejected_response"}, {"chosen", "rejected"}},
    {"Stack Exchange pairs", {"response_j", "response_k"}, {"chosen", "rejected"}},
    {"Argilla's rated generations", {"generations", "ratings"}, {"replies", "scores"}},
    {"Alpaca's instructions", {"output"}, {"completion"}},
    {"questions with answers", {"response"}, {"completion"}},
    {"questions with answers", {"solution"}, {"completion"}},
    {"questions with answers", {"answer"}, {"completion"}},
});

bool has_our_answers(const Json& record) {
  return suits(record, RowShape::kRanking, "") || has_column(record, "completion");
}

const Layout* find_layout(const Json& record) {
  if (has_our_answers(record)) return nullptr;
  const auto* const found = std::ranges::find_if(kLayouts, [&](const Layout& layout) {
    return has_column(record, layout.theirs[0]) && (layout.theirs[1].empty() || has_column(record, layout.theirs[1]));
  });
  return found == kLayouts.end() ? nullptr : found;
}

// Alpaca's "input" and Dolly's "context" follow the instruction, and LLaMA-Factory's "history" lists earlier exchanges.
Json turns_of(const Json& record, const Json& question) {
  Json turns = Json::array();
  const Json& given = column(record, "history");
  for (const Json& exchange : given.is_array() ? given : structure_in(given)) {
    if (!exchange.is_array() || exchange.size() != 2 || !exchange[0].is_string() || !exchange[1].is_string()) {
      throw InputError("each item of \"history\" must list two strings: a question and its answer");
    }
    turns.push_back(message("user", exchange[0]));
    turns.push_back(message("assistant", exchange[1]));
  }
  auto text = question.get<std::string>();
  for (const std::string_view name : {"input", "context"}) {
    const Json& more = column(record, name);
    if (more.is_string() && !is_blank(more) && more != question) text += "\n\n" + more.get<std::string>();
  }
  turns.push_back(message("user", text));
  return turns;
}

std::string_view name_of_form(const Json& record, const Layout* layout) {
  if (layout != nullptr) return layout->form;
  if (has_column(record, "chosen")) return has_column(record, "question") ? "Orca's pairs" : "Argilla's pairs";
  if (has_column(record, "label")) return "questions with unpaired answers";
  return has_our_answers(record) ? "questions with answers" : "questions alone";
}

}  // namespace

bool has_lone_answer(const Json& record) {
  return std::ranges::any_of(
      kLayouts, [&](const Layout& layout) { return layout.theirs[1].empty() && has_column(record, layout.theirs[0]); });
}

void take_system_prompt(Json& record) {
  Json system = column(record, "system_prompt");
  if (system.is_string() && is_blank(column(record, "system")) && find_question(record) != nullptr)
    record["system"] = std::move(system);
}

void settle_alpaca_prompt(Json& record, const FormTarget& target) {
  const Json& output = column(record, "output");
  if (!column(record, "prompt").is_string() || !output.is_string() || has_our_answers(record)) return;
  Json& prompt = *find_column(record, "prompt");
  auto& text = prompt.get_ref<std::string&>();
  const auto words = [&](std::string_view name) {
    const Json* const value = first_string(record, {name});
    return value == nullptr ? "" : trimmed(value->get_ref<const std::string&>());
  };
  if (const std::string_view instruction = words("instruction"); !instruction.empty()) {
    std::string_view rest = trimmed(text);
    for (const std::string_view asked : {instruction, words("input")}) {
      const size_t at = rest.find(asked);
      if (at == rest.npos) return;
      rest.remove_prefix(at + asked.size());
    }
    if (!is_blank(output) && rest.ends_with(words("output"))) prompt = nullptr;
  } else if (text.find(words("input")) == text.npos &&
             (target.shape == RowShape::kCompletion || target.shape == RowShape::kUnpaired)) {
    text += "\n\n" + column(record, "input").get<std::string>();
  }
}

std::optional<Adapted> adapt_question(Json& record, const FormTarget& target) {
  const Json* const question = find_question(record);
  const Layout* const layout = find_layout(record);
  if (question == nullptr) {
    if (layout == nullptr || !has_column(record, "prompt")) return std::nullopt;
    // Beside a "prompt", a single answer is for a reward program, unless the objective needs a completion.
    const bool needs_one = target.shape == RowShape::kCompletion || target.shape == RowShape::kUnpaired;
    if (layout->ours[0] == "completion" && !needs_one) return std::nullopt;
  }
  const std::string form(name_of_form(record, layout));
  if (question != nullptr) {
    Json turns = turns_of(record, *question);
    if (answers_hold(record, turns)) return std::nullopt;
    const Json* const system = first_string(record, {"system"});
    Json prompt = prompt_of(system != nullptr ? *system : Json(), std::move(turns), target);
    record["prompt"] = std::move(prompt);
  }
  for (size_t i = 0; layout != nullptr && i < layout->theirs.size() && !layout->theirs[i].empty(); ++i) {
    Json answer = column(record, layout->theirs[i]);
    // The answer to a sum may be stored as a number.
    if (answer.is_number()) answer = answer.dump();
    record[std::string(layout->ours[i])] = std::move(answer);
  }
  return one_record(form, record);
}

std::optional<Adapted> adapt_webgpt(Json& record, const FormTarget& target) {
  if (has_column(record, "prompt") || has_our_answers(record)) return std::nullopt;
  if (!has_column(record, "answer_0") || !has_column(record, "answer_1")) return std::nullopt;
  const Json& given = column(record, "question");
  const Json spelt = structure_in(given);
  const Json* question = first_string(spelt.is_object() ? spelt : given, {"full_text"});
  if (question == nullptr) question = first_string(record, {"question.full_text", "question"});
  if (question == nullptr)
    throw InputError("\"question\" with its \"full_text\" is missing ({})", list_columns(record));
  const double first = target.as_listed ? 1 : number_column(record, "score_0");
  const double second = target.as_listed ? 0 : number_column(record, "score_1");
  Json pair{{"prompt", prompt_of(nullptr, Json::array({message("user", *question)}), target)},
            {"chosen", text_column(record, first > second ? "answer_0" : "answer_1")},
            {"rejected", text_column(record, first > second ? "answer_1" : "answer_0")}};
  Adapted adapted = one_record("WebGPT's comparisons", pair);
  if (first == second && target.shape.value_or(RowShape::kPrompt) != RowShape::kPrompt) {
    adapted.records.clear();
    adapted.remarks.insert(Remark::kNoPreference);
  }
  return adapted;
}

}  // namespace preftune::data
