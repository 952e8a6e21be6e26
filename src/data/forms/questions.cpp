// Records that hold the user's turn in a column of its own: Orca's, Argilla's, Alpaca's, GSM8K's and WebGPT's.
#include <algorithm>
#include <array>

#include "base/ascii.h"
#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"
#include "data/forms/form.h"
#include "data/forms/messages.h"
#include "data/forms/plain_prompt.h"
#include "data/left_out.h"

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

// An instruction that is also the system message is the question only if there is no other.
const Json* find_question(const Json& record) {
  if (has_column(record, "prompt")) return nullptr;
  const Json* const instruction = first_string(record, {"instruction"});
  const Json* const other = first_string(record, {"question", "query", "problem", "input"});
  if (instruction == nullptr) return other;
  return *instruction == column(record, "system") && other != nullptr && !is_blank(*other) ? other : instruction;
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

// A task's question, Alpaca's "input", Dolly's "context" and BoolQ's "passage" follow the instruction.
Json turns_of(const Json& record, const Json& question) {
  auto text = question.get<std::string>();
  const Json* const found = first_string(record, {"question", "query", "problem"});
  const Json& asked = found != nullptr ? *found : question;
  append_missing(text, asked);
  for (const std::string_view name : {"input", "context", "passage"}) {
    if (const Json& more = column(record, name); more != question && more != asked) append_paragraphs(text, more);
  }
  return behind_history(record, text);
}

// A letter or a number means nothing without the list that it points into.
void require_choices(const Json& record, const Json& asked, const Json& answer) {
  if (!answer.is_number() && !(answer.is_string() && trimmed(answer.get_ref<const std::string&>()).size() == 1)) return;
  // C-Eval has a column for each letter.
  for (const std::string_view name : {"choices", "options", "A"}) {
    const Json& choices = column(record, name);
    if (!lacks(asked.get_ref<const std::string&>(), choices)) continue;
    const std::string first =
        name == "A" ? "A" : fmt::format("{}.{}", name, choices.is_object() ? choices.begin().key() : "0");
    throw InputError(
        "the question does not show its choices. Set dataset_as_messages, and write them into the prompt with "
        "dataset_formats, where {{{}}} is the first. Or leave them out with dataset_select_columns",
        first);
  }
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
    if (layout != nullptr && layout->ours[0] == "completion")
      require_choices(record, turns.back()["content"], column(record, layout->theirs[0]));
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
