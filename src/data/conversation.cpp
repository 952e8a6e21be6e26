#include "data/conversation.h"

#include <algorithm>

#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view other) { return same_word(word, other); });
}

// The mapping or list itself, or the one that its text spells.
Json structure_of(const Json& value) { return value.is_string() ? structure_in(value) : without_nulls(value); }

ToolCall read_call(const Json& given) {
  Json call = structure_of(given);
  if (!call.is_object()) throw InputError("has a tool call that is {}, not a mapping", describe_value(given));
  const Json function = has_column(call, "function") ? structure_of(column(call, "function")) : call;
  const Json& name = column(function, "name");
  if (!name.is_string()) throw InputError("has a tool call with no \"name\"");
  const Json& spelt = column(function, has_column(function, "arguments") ? "arguments" : "parameters");
  Json arguments = is_blank(spelt) ? Json::object() : spelt.is_string() ? structure_in(spelt) : spelt;
  if (!arguments.is_object()) {
    throw InputError("calls {} with {} as its arguments, where a mapping or its JSON text is needed", name.dump(),
                     describe_value(spelt));
  }
  for (const char* known : {"function", "name", "arguments", "parameters"}) call.erase(known);
  return {name.get<std::string>(), std::move(arguments), std::move(call)};
}

void read_calls(const Json& given, Turn& turn) {
  if (is_blank(given)) return;
  const Json calls = given.is_string() ? structure_in(given) : given;
  if (!calls.is_structured()) throw InputError("has {} as its tool calls, not a list", describe_value(given));
  if (calls.is_object()) return turn.calls.push_back(read_call(calls));
  for (const Json& call : calls) turn.calls.push_back(read_call(call));
}

bool is_part(const Json& item) { return column(item, "type").is_string(); }

void read_part(const Json& part, Turn& turn) {
  if (part.is_string()) return void(turn.text += part.get_ref<const std::string&>());
  const std::string type = is_part(part) ? column(part, "type").get<std::string>() : "text";
  const bool is_reasoning = is_one_of(type, {"thinking", "reasoning"});
  if (!is_reasoning && !is_one_of(type, {"text", "input_text", "output_text"})) {
    throw InputError("has a part of type \"{}\", and only text can be trained", type);
  }
  for (const std::string_view name : {"text", "thinking", "reasoning", "value", "content"}) {
    const Json& text = column(part, name);
    if (text.is_string()) return void((is_reasoning ? turn.reasoning : turn.text) += text.get<std::string>());
  }
  throw InputError("has a part with no \"text\"");
}

// A tool may answer with any JSON, and a list of that is not a list of parts.
bool holds_parts(const Json& content, const Turn& turn) {
  if (!content.is_array()) return false;
  return turn.role != "tool" || std::any_of(content.begin(), content.end(), [](const Json& item) {
           return is_part(item) && is_one_of(column(item, "type").get<std::string>(), {"text", "image", "image_url"});
         });
}

void read_content(const Json& content, Turn& turn) {
  if (content.is_string()) {
    turn.text = content.get<std::string>();
  } else if (holds_parts(content, turn)) {
    for (const Json& part : content) read_part(part, turn);
  } else if (turn.role != "tool" && is_part(content)) {
    read_part(content, turn);
  } else {
    turn.text = json_text(without_nulls(content));
  }
}

void read_reasoning(std::string_view key, const Json& value, Turn& turn) {
  if (is_blank(value)) return;
  if (!value.is_string()) throw InputError("has {} as its \"{}\", where text is needed", describe_value(value), key);
  if (!turn.reasoning.empty() && value != turn.reasoning) throw InputError("has two different reasonings");
  turn.reasoning = value.get<std::string>();
}

void read_mark(std::string_view key, const Json& value, Turn& turn) {
  const std::optional<bool> trained = label_in(value);
  if (!trained) throw InputError("has {} as its \"{}\", where 1 or 0 is needed", describe_value(value), key);
  turn.trained = *trained && turn.trained.value_or(true);
}

Turn read_turn(const Json& message) {
  Turn turn{.role = message["role"].get<std::string>()};
  for (const auto& [key, value] : message.get_ref<const Json::object_t&>()) {
    if (value.is_null() || key == "role") continue;
    if (same_word(key, "content")) {
      read_content(value, turn);
    } else if (is_one_of(key, {"reasoning_content", "thinking", "reasoning"})) {
      read_reasoning(key, value, turn);
    } else if (is_one_of(key, {"tool_calls", "function_call"})) {
      read_calls(value, turn);
    } else if (is_one_of(key, {"weight", "train"})) {
      read_mark(key, value, turn);
    } else {
      turn.fields[key] = without_nulls(value);
    }
  }
  return turn;
}

}  // namespace

Conversation read_conversation(const Json& messages) {
  Conversation turns;
  turns.reserve(messages.size());
  try {
    for (const Json& message : messages) turns.push_back(read_turn(message));
  } catch (const InputError& error) {
    throw InputError("message {} {}", turns.size() + 1, error.what());
  }
  return turns;
}

Json without_nulls(Json value) {
  if (!value.is_structured()) return value;
  Json kept = value.is_object() ? Json::object() : Json::array();
  for (auto&& member : value.items()) {
    if (value.is_array()) {
      kept.push_back(without_nulls(std::move(member.value())));
    } else if (!member.value().is_null()) {
      kept.get_ref<Json::object_t&>().emplace_back(member.key(), without_nulls(std::move(member.value())));
    }
  }
  return kept;
}

std::string json_text(const Json& value) {
  std::string text;
  for (const char letter : value.dump(0)) {
    if (letter != '\n') {
      text += letter;
    } else if (text.back() == ',') {
      text += ' ';
    }
  }
  return text;
}

size_t leading_instructions(const Conversation& turns) {
  const auto instructs = [](const Turn& turn) { return turn.role == "system" || turn.role == "developer"; };
  return std::ranges::find_if_not(turns, instructs) - turns.begin();
}

Json transcript_of(const EpisodeLog& episode) {
  Json messages = Json::parse(episode.prompt);
  if (messages.is_string()) messages = Json::array({Json{{"role", "user"}, {"content", messages}}});
  for (Json& message : Json::parse(episode.messages)) messages.push_back(std::move(message));
  return messages;
}

}  // namespace preftune::data
