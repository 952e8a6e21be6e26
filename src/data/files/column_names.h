// Tells a header from a title, a row from an object that holds rows, and a message from a row, by their names. What a
// column means is decided elsewhere, and any other name is as good there.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "base/ascii.h"

namespace preftune::data {

inline bool is_usual_column(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"prompt",   "chosen",          "rejected",          "completion", "label",       "messages",    "conversations",
       "text",     "system",          "question",          "answer",     "instruction", "input",       "output",
       "response", "chosen_response", "rejected_response", "replies",    "responses",   "completions", "answers"});
  return std::ranges::count(kNames, lower_case(trimmed(name))) > 0;
}

inline bool is_message_field(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>({"role", "content", "from", "value"});
  return std::ranges::count(kNames, lower_case(name)) > 0;
}

}  // namespace preftune::data
