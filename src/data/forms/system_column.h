// Puts a record's "system" column in front of its texts.
#pragma once

#include "data/forms/form.h"

namespace preftune::data {

// Makes a plain prompt a turn of the user's, and opens each conversation with the system message, if there is one.
void make_conversations(nlohmann::ordered_json& record, const FormTarget& target);

// Does nothing unless the record has the column, and its texts lack the message. A prompt is then a turn of the user's,
// even if the column is empty. Plain text that has no prompt opens with the message.
void add_system(nlohmann::ordered_json& record, const FormTarget& target);

}  // namespace preftune::data
