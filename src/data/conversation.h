// A conversation, however its data set spelt it. Errors do not name the place.
#pragma once

#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/example.h"

namespace preftune::data {

// What a family of models writes round its reasoning.
struct ReasoningTags {
  std::string_view begin;
  std::string_view end;
  std::string_view gap;  // Between the end and the answer.
};

inline constexpr std::array kReasoningTags{ReasoningTags{"<think>", "</think>", "\n\n"},
                                           ReasoningTags{"<|channel>thought", "<channel|>", ""}};  // Gemma 4's

struct ToolCall {
  std::string name;
  nlohmann::ordered_json arguments;  // An object.
  nlohmann::ordered_json fields;     // The call's others, such as "id".
};

struct Turn {
  std::string role;
  std::string text;       // It may open with reasoning of its own, up to an end tag.
  std::string reasoning;  // From a field of its own.
  std::vector<ToolCall> calls;
  std::optional<bool> trained;    // Unset unless the data says.
  nlohmann::ordered_json fields;  // The message's others, such as "tool_call_id". Null if there are none.

  bool is_assistant() const { return role == "assistant"; }
  bool is_trained() const { return is_assistant() && trained.value_or(true); }
};

using Conversation = std::vector<Turn>;

// `messages` is a list of objects that each have a "role". Throws InputError.
Conversation read_conversation(const nlohmann::ordered_json& messages);

// All of an episode's messages. A prompt that is a string becomes a user's message.
nlohmann::ordered_json transcript_of(const EpisodeLog& episode);

// Without the null members of its objects, which columnar formats add for the fields of other rows.
nlohmann::ordered_json without_nulls(nlohmann::ordered_json value);

// With a space after each comma and colon, as chat templates write JSON.
std::string json_text(const nlohmann::ordered_json& value);

// How many turns at the start instruct the model: the system's and the developer's.
size_t leading_instructions(const Conversation& turns);

}  // namespace preftune::data
