#include "data/forms/adapt.h"

#include <fmt/format.h>

#include <array>

#include "base/ascii.h"
#include "data/cells.h"
#include "data/chat_format.h"
#include "data/columns.h"
#include "data/forms/messages.h"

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

// A text that was put through a template sets its system message apart, by line ends or by markup. The same words
// inside a question are no system message.
bool holds_system(std::string_view text, std::string_view system) {
  const auto is_among = [](char letter, std::string_view letters) { return letters.find(letter) != letters.npos; };
  for (size_t at = text.find(system); at != text.npos; at = text.find(system, at + system.size())) {
    const size_t before = text.substr(0, at).find_last_not_of(' ');
    const size_t after = text.find_first_not_of(' ', at + system.size());
    const bool opens = before == text.npos || is_among(text[before], "\n>]:");
    if (opens && (after == text.npos || is_among(text[after], "\r\n<[") || is_among(system.back(), ".!?"))) return true;
  }
  return false;
}

// Whether the record has a "system" column that its prompt lacks.
bool lacks_system(const Json& record) {
  const Json& system = column(record, "system");
  if (!system.is_string() || is_blank(system)) return false;
  for (const std::string_view name : {"prompt", "chosen", "messages", "text"}) {
    const Json& text = column(record, name);
    const Json& first = text.is_array() && !text.empty() ? column(text[0], "content") : text;
    if (first.is_string() &&
        holds_system(first.get_ref<const std::string&>(), trimmed(system.get_ref<const std::string&>()))) {
      return false;
    }
  }
  return true;
}

void make_conversations(Json& record, const FormTarget& target) {
  const Json& system = column(record, "system");
  const Json& answer = column(record, has_column(record, "chosen") ? "chosen" : "completion");
  const bool answers_are_whole = answer.is_array() && !opens_with(answer, "assistant");
  if (Json* prompt = find_column(record, "prompt"); prompt != nullptr && prompt->is_string() && !answers_are_whole) {
    *prompt = Json::array({message("user", std::move(*prompt))});
  }
  for (const std::string_view name : {"prompt", "chosen", "rejected", "completion", "messages"}) {
    Json* const turns = find_column(record, name);
    if (turns == nullptr || !turns->is_array() || opens_with(*turns, "assistant")) continue;
    *turns = with_system(system, std::move(*turns), target);
  }
}

// With a system message a prompt is a turn of the user's. Plain text that has no prompt opens with the message.
void add_system(Json& record, const FormTarget& target) {
  const auto is_conversation = [&](std::string_view name) { return column(record, name).is_array(); };
  if (target.has_template &&
      (has_column(record, "prompt") || is_conversation("chosen") || is_conversation("messages"))) {
    return make_conversations(record, target);
  }
  const std::string opening = column(record, "system").get<std::string>() + "\n\n";
  const bool has_prompt = has_column(record, "prompt");
  for (const std::string_view name : {"prompt", "chosen", "rejected", "text"}) {
    Json* const text = find_column(record, name);
    if (text != nullptr && text->is_string() && has_prompt == (name == "prompt")) {
      text->get_ref<std::string&>().insert(0, opening);
    }
  }
}

}  // namespace

FormTarget target_for(const RowEncoder& encoder) {
  const ChatFormat* format = encoder.chat_format();
  return {.has_template = format != nullptr, .takes_system = format == nullptr || format->takes_system()};
}

Adapted adapt(Json record, const ColumnMapping& mapping, FormTarget target) {
  const bool sharegpt = respell_messages(record, mapping, target.text_field);
  read_list_cells(record);
  target.as_messages =
      mapping.as_messages || (mapping.columns.contains("system") && !mapping.formats.contains("prompt"));

  // A whole text is all that SFT takes from a record, whatever else that holds.
  // A tree's root has a "text" too, which is only the first question.
  const bool is_whole_text = target.shape == RowShape::kCompletion &&
                             !whole_text_column(record, target.text_field).empty() &&
                             (!target.text_field.empty() || !column(record, "replies").is_array());
  std::optional<Adapted> adapted;
  for (size_t i = 0; i < kAdapters.size() && !adapted && !is_whole_text; ++i) adapted = kAdapters[i](record, target);
  if (!adapted) adapted = one_record(name_in_trl(record, target.text_field), record);

  for (Json& each : adapted->records) {
    if (target.as_messages) {
      make_conversations(each, target);
    } else if (lacks_system(each)) {
      add_system(each, target);
    }
  }
  if (sharegpt) adapted->form = "ShareGPT conversations";
  if (!mapping.columns.empty() || !mapping.formats.empty()) adapted->form = "mapped columns, as " + adapted->form;
  return std::move(*adapted);
}

}  // namespace preftune::data
