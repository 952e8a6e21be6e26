// Finds where a chat template puts the texts that the assistant is given: the user's, and the tools' results.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/range.h"
#include "data/chat_format.h"

namespace preftune::data {

struct PlacedTurns {
  std::string text;
  // For each turn, the bytes of its text. Unset for the assistant's, for leading instructions, and for a turn that the
  // template leaves out.
  std::vector<std::optional<Range>> places;
};

// Renders once, with markers in those texts, which are then taken out. Throws InputError if the template does. The
// first turn's place leaves out `instruction_bytes` at its start.
PlacedTurns place_turns(const ChatFormat& format, Conversation turns, bool add_generation_prompt,
                        const nlohmann::ordered_json& variables, size_t instruction_bytes = 0);

}  // namespace preftune::data
