// What the adapters share. Each knows one way in which data sets are published, and rewrites such a record in TRL's
// columns. They throw InputError, which does not name the place.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "data/example.h"
#include "data/remark.h"

namespace preftune::data {

// What the records are for.
struct FormTarget {
  std::optional<RowShape> shape;  // Unset: whichever makes most use of the record.
  std::string_view text_field;
  bool has_template = true;  // Else turns that the record does not list as messages become plain text.
  bool takes_system = true;  // Else a system prompt of a column of its own opens the user's first turn.
  bool as_messages = false;
  bool has_format = false;  // The user has said how the prompt is written.
  bool as_listed = false;   // To be scored: one record, with its answers in the order that they have.
};

struct Adapted {
  std::string form;
  std::vector<nlohmann::ordered_json> records;
  std::multiset<Remark> remarks;
};

// An adapter that does not know the record leaves it as it was, and returns nothing.
using Adapter = std::optional<Adapted>(nlohmann::ordered_json& record, const FormTarget& target);

Adapter adapt_open_assistant;
Adapter adapt_webgpt;
Adapter adapt_history;
Adapter adapt_question;
Adapter adapt_transcripts;

// Whether a column such as "output" or "solution" holds an answer.
bool has_lone_answer(const nlohmann::ordered_json& record);

// "Human: ... Assistant: ..."
bool is_transcript(const nlohmann::ordered_json& value);
// Leaves alone what is no transcript. One that ends on the assistant's label ends with the user's turn.
void transcript_to_turns(nlohmann::ordered_json& text);

// `turns` behind the system prompt, if that is not blank and they have none.
nlohmann::ordered_json with_system(const nlohmann::ordered_json& system, nlohmann::ordered_json turns,
                                   const FormTarget& target);

// The same as a prompt: a conversation, or for a model with no template, each turn followed by a blank line.
nlohmann::ordered_json prompt_of(const nlohmann::ordered_json& system, nlohmann::ordered_json turns,
                                 const FormTarget& target);

// Whether the record's answers begin with a prompt of their own, of which `turns` are then a copy for people to read.
bool answers_hold(const nlohmann::ordered_json& record, const nlohmann::ordered_json& turns);

Adapted one_record(std::string form, nlohmann::ordered_json& record);

}  // namespace preftune::data
