#include "data/forms/adapt.h"

#include <fmt/format.h>

#include <array>
#include <utility>

#include "data/cells.h"
#include "data/chat_format.h"
#include "data/columns.h"
#include "data/forms/messages.h"
#include "data/forms/plain_prompt.h"
#include "data/forms/system_column.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kAdapters{adapt_open_assistant, adapt_webgpt, adapt_history, adapt_question, adapt_transcripts};

void read_list_cells(Json& record) {
  for (const std::string_view name :
       {"replies", "responses", "completions", "answers", "generations", "scores", "ranks", "ratings"}) {
    Json* const cell = find_column(record, name);
    if (cell == nullptr) continue;
    if (Json list = structure_in(*cell); list.is_array() || is_blank(*cell)) *cell = std::move(list);
  }
}

// OpenOrca's name for the system message, and LLaMA-Factory's for the label.
void take_synonyms(Json& record) {
  for (const auto& [theirs, ours] : {std::pair{"system_prompt", "system"}, {"kto_tag", "label"}}) {
    const Json* const value = find_column(record, theirs);
    if (value == nullptr || !value->is_primitive() || !is_blank(column(record, ours))) continue;
    Json copy = *value;
    record[ours] = std::move(copy);
  }
}

std::string name_in_trl(const Json& record, std::string_view text_field) {
  bool conversational = false;
  for (const std::string_view name :
       std::initializer_list<std::string_view>{"prompt", "chosen", "completion", "messages", text_field}) {
    conversational |= column(record, name).is_array();
  }
  const std::string_view kind = [&] {
    switch (shape_of(record, text_field).value_or(RowShape::kPrompt)) {
      case RowShape::kPair:
        return "pairs";
      case RowShape::kRanking:
        return "rankings";
      case RowShape::kUnpaired:
        return "unpaired rows";
      case RowShape::kCompletion:
        return whole_text_column(record, text_field).empty() ? "prompts with completions" : "whole texts";
      case RowShape::kPrompt:
        break;
    }
    return "prompts alone";
  }();
  return fmt::format("{} in TRL's {} form", kind, conversational ? "conversational" : "standard");
}

// A conversation that waits for an answer, beside a column that holds one, is the prompt. If `replaces_answer`, so is
// one that has an answer of its own.
void take_history_as_prompt(Json& record, bool replaces_answer) {
  Json* const turns = find_column(record, history_column(record));
  if (turns == nullptr) return;
  if (replaces_answer && ends_with_answer(*turns)) {
    take_last_turn(*turns);
  } else if (column(turns->back(), "role") == "assistant") {
    return;
  }
  Json prompt = std::exchange(*turns, nullptr);
  if (Json* text = find_column(record, "text")) *text = nullptr;
  record["prompt"] = std::move(prompt);
}

// Finds the prompt of a record that has its answers in columns.
void find_prompt(Json& record, const ColumnMapping& mapping, const FormTarget& target) {
  if (!target.text_field.empty()) return;
  const auto has = [&](std::string_view name) { return has_column(record, name); };
  const bool completes = target.shape == RowShape::kCompletion;
  if (has("prompt")) {
    if (!completes || has("completion") || !has_lone_answer(record)) return;
    // SFT would take messages that wait for this answer for the whole text.
    Json given = column(record, "prompt");
    take_history_as_prompt(record, /*replaces_answer=*/false);
    if (mapping.columns.contains("prompt") || target.has_format) record["prompt"] = std::move(given);
    return;
  }
  // The column that the user names is trained, whatever whole texts stand beside it.
  const bool is_named = completes && mapping.columns.contains("completion");
  if (Json* text = find_column(record, "text"); text != nullptr && is_named) *text = nullptr;
  if (Json* whole = find_column(record, "completion");
      is_named && whole != nullptr && whole->is_array() && whole->size() > 1 && !opens_with(*whole, "assistant")) {
    Json prompt = std::move(*whole);
    *whole = take_last_turn(prompt);
    record["prompt"] = std::move(prompt);
  } else if (has("completion") || has("replies") || (completes && (has("chosen") || has_lone_answer(record)))) {
    take_history_as_prompt(record, is_named || (target.shape == RowShape::kUnpaired && has("completion")));
  }
}

// The mapping has run before the record had its pair under our names.
void take_chosen_as_completion(Json& record) {
  if (!has_column(record, "chosen")) refuse_missing_column(record, "chosen", "completion");
  Json chosen = column(record, "chosen");
  record["completion"] = std::move(chosen);
}

}  // namespace

FormTarget target_for(const RowEncoder& encoder) {
  const ChatFormat* format = encoder.chat_format();
  return {.has_template = format != nullptr, .takes_system = format == nullptr || format->takes_system()};
}

Adapted adapt(Json record, const ColumnMapping& mapping, FormTarget target) {
  const bool sharegpt = respell_messages(record, mapping, target.text_field);
  read_list_cells(record);
  target.has_format = mapping.formats.contains("prompt");
  target.as_messages = mapping.as_messages;

  const bool awaits_chosen = mapping.trains_chosen() && !has_column(record, "chosen");
  take_synonyms(record);
  complete_plain_prompt(record, mapping, target);
  find_prompt(record, mapping, target);

  // A whole text is all that SFT takes from a record, whatever else that holds.
  // A tree's root has a "text" too, which is only the first question.
  const bool is_whole_text = target.shape == RowShape::kCompletion &&
                             !whole_text_column(record, target.text_field).empty() &&
                             (!target.text_field.empty() || !column(record, "replies").is_array());
  if (Json* text = find_column(record, whole_text_column(record, target.text_field));
      text != nullptr && is_whole_text && mapping.as_messages)
    transcript_to_turns(*text);
  const Json system = column(record, "system");
  std::optional<Adapted> adapted;
  for (size_t i = 0; i < kAdapters.size() && !adapted && !is_whole_text; ++i) adapted = kAdapters[i](record, target);
  if (!adapted) adapted = one_record(name_in_trl(record, target.text_field), record);

  for (Json& each : adapted->records) {
    // Some forms make new records.
    if (!system.is_null() && !has_column(each, "system")) each["system"] = system;
    if (awaits_chosen) take_chosen_as_completion(each);
    if (target.as_messages) make_conversations(each, target);
    add_system(each, target);
  }
  if (sharegpt) adapted->form = "ShareGPT conversations";
  if (!mapping.columns.empty() || !mapping.formats.empty()) adapted->form = "mapped columns, as " + adapted->form;
  return std::move(*adapted);
}

}  // namespace preftune::data
