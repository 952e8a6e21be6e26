// The text of one option's value: what each kind accepts, and what it then means.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "app/option_table.h"

namespace preftune {

// Takes YAML's 1_000 and 0x1f too.
std::optional<double> parse_number(std::string_view text);

// "a b c" as {"a", "b", "c"}.
std::vector<std::string> split_words(std::string_view words);

// The same of a list in one text, which may also have commas, or be written as Python does: "['a', 'b']".
std::vector<std::string> split_list(std::string text);

// "24gib", in lower case.
std::optional<double> parse_bytes(std::string_view text);

// The value as it is kept, or nothing if the option does not take it.
std::optional<std::string> accepted_value(const Option& option, const std::string& value);

// "a whole number from 1, or auto"
std::string describe_values(const Option& option);

}  // namespace preftune
