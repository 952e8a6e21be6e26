// The text of one option's value: what each kind accepts, and what it then means.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/ascii.h"
#include "cli/option_table.h"

namespace preftune::cli {

inline constexpr int32_t kLargestSize = std::numeric_limits<int32_t>::max();

// Takes YAML's 1_000 and 0x1f too.
std::optional<double> parse_number(std::string_view text);

// The items of a list in one text: "a b", "a,b", or as Python writes it, "['a', 'b']".
std::vector<std::string> split_list(std::string text);

// "24gib", in lower case.
std::optional<double> parse_bytes(std::string_view text);

// The value as it is kept, or nothing if the option does not take it.
std::optional<std::string> accepted_value(const Option& option, const std::string& value);

// "a whole number from 1, or auto"
std::string describe_values(const Option& option);

}  // namespace preftune::cli
