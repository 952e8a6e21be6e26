// A row's conversations, and the texts that a chat template makes of them.
#pragma once

#include <string>
#include <vector>

#include "data/chat_format.h"
#include "data/row_text.h"

namespace preftune::data {

struct Dialogue {
  Conversation prompt;                // Empty for one undivided conversation.
  std::vector<Conversation> answers;  // Each goes on from the prompt.
  nlohmann::ordered_json variables;
  TextUse use;
  // Where the template has no system role: the system message with which the prompt's first text opens, and the gap.
  std::string folded_system;
};

// Throws InputError, which does not name the place.
RowText render_dialogue(const ChatFormat& format, Dialogue dialogue);

}  // namespace preftune::data
