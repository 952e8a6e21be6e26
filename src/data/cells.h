// Reads numbers, labels and lists from values that may be text, as every cell of a CSV file is.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>

namespace preftune::data {

// Equal but for the case of ASCII letters, and spaces at either end.
bool same_word(std::string_view a, std::string_view b);

// Null, or a string of nothing but spaces.
bool is_blank(const nlohmann::ordered_json& value);

// A finite number, or its text. A decimal comma will do, unless it could as well part thousands: "1,250".
std::optional<double> number_in(const nlohmann::ordered_json& value);

// A boolean, or a word for one: "TRUE", "no".
std::optional<bool> truth_in(const nlohmann::ordered_json& value);

// The same, or 1 or 0.
std::optional<bool> label_in(const nlohmann::ordered_json& value);

// The list or object that a string spells, as JSON or as Python and NumPy print it. Null if it spells none.
nlohmann::ordered_json structure_in(const nlohmann::ordered_json& value);

}  // namespace preftune::data
