// A row's conversations, and the texts that a chat template makes of them.
#pragma once

#include <vector>

#include "data/chat_format.h"
#include "data/row_text.h"

namespace preftune::data {

struct Dialogue {
  Conversation prompt;                // Empty for one undivided conversation.
  std::vector<Conversation> answers;  // Each goes on from the prompt.
  nlohmann::ordered_json variables;
  TextUse use;
};

// Throws InputError, which does not name the place.
RowText render_dialogue(const ChatFormat& format, Dialogue dialogue);

}  // namespace preftune::data
