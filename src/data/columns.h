// The columns of a row: how to get at them, and which shapes they can make. Errors do not name the place.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "data/example.h"

namespace preftune::data {

// A name matches as it is spelt, or else whatever its letter case and the spaces around it. Throws InputError if
// several columns then match.
const nlohmann::ordered_json* find_column(const nlohmann::ordered_json& row, std::string_view name);
nlohmann::ordered_json* find_column(nlohmann::ordered_json& row, std::string_view name);

// Null if the row has no such column. Columnar formats write null for the same.
const nlohmann::ordered_json& column(const nlohmann::ordered_json& row, std::string_view name);
bool has_column(const nlohmann::ordered_json& row, std::string_view name);

// "the row has prompt, chosen"
std::string list_columns(const nlohmann::ordered_json& row);

// "the number 2", "of type array"
std::string describe_value(const nlohmann::ordered_json& value);

// These throw InputError unless the value is a string, or a list of messages that each have a role and a content.
// `title` is what the message calls it.
void check_text(const nlohmann::ordered_json& value, const std::string& title);
const nlohmann::ordered_json& text_column(const nlohmann::ordered_json& row, std::string_view name);

// Throws InputError unless it holds a number, or the text of one.
double number_column(const nlohmann::ordered_json& row, std::string_view name);

// The name under which the row lists ranked replies, or an empty one.
std::string_view replies_column(const nlohmann::ordered_json& row);

// The name of the column that holds the row as one whole text or conversation, or an empty one if it has none or is a
// prompt with a completion. `text_field` is empty unless the user has named the column.
std::string_view whole_text_column(const nlohmann::ordered_json& row, std::string_view text_field);

// Whether the row has the columns that mark this shape. A row may suit several shapes.
bool suits(const nlohmann::ordered_json& row, RowShape shape, std::string_view text_field);

// The shape that makes most use of the row's columns.
std::optional<RowShape> shape_of(const nlohmann::ordered_json& row, std::string_view text_field);

}  // namespace preftune::data
