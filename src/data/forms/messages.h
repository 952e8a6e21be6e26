// Brings a record's conversations into the one spelling that chat templates take: lists of "role" and "content".
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "data/column_mapping.h"

namespace preftune::data {

// Takes ShareGPT's "from" and "value", the mapping's own fields and roles, a message that is in no list, and a
// conversation that a cell holds as text. Returns whether any message was ShareGPT's. `text_field` may name one more
// column to look at.
bool respell_messages(nlohmann::ordered_json& record, const ColumnMapping& mapping, std::string_view text_field);

nlohmann::ordered_json message(std::string_view role, nlohmann::ordered_json content);

// Whether the value is a conversation whose first message has this role.
bool opens_with(const nlohmann::ordered_json& value, std::string_view role);

// The name of the column that holds the record's conversation, or an empty one.
std::string_view history_column(const nlohmann::ordered_json& record);

// Whether the value is a conversation in which the assistant has the last of several turns.
bool ends_with_answer(const nlohmann::ordered_json& value);

// Removes the conversation's last turn, and returns it as a conversation.
nlohmann::ordered_json take_last_turn(nlohmann::ordered_json& turns);

}  // namespace preftune::data
