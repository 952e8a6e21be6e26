// Finds text that a record has beside its prompt, and that the model would never see.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "data/row_text.h"

namespace preftune::data {

// Whether `text` lacks the value, or an item of it. Templates rewrite some text, so this goes by samples: one line of a
// string, a list's first items, a conversation's last message, and one member of a mapping.
bool lacks(std::string_view text, const nlohmann::ordered_json& value);

// Whether the row leaves out a column that usually belongs to the prompt, or if `is_imitated` to the completion.
bool leaves_out_column(const nlohmann::ordered_json& record, const RowText& row, bool is_imitated);

// Whether the row leaves out the record's tools, or its calls. `format` has written it, if it is templated.
bool leaves_out_tools(const nlohmann::ordered_json& record, const RowText& row, const ChatFormat* format);

}  // namespace preftune::data
