// The text that is trained for a conversation. It is the chat template's, except where that would lose something:
// a trained turn is then put in as the model would have produced it, or else the conversation is refused.
#pragma once

#include <string>
#include <vector>

#include "base/range.h"
#include "data/chat_format.h"

namespace preftune::data {

struct Transcript {
  std::string text;
  std::vector<Range> trained;  // The bytes of each trained turn, from after its opening. Only if they were asked for.
};

struct TranscriptNeeds {
  bool trained_bytes = false;
  bool end_token = true;  // A last turn that the template leaves open is closed.
};

// These throw InputError, which does not name the row. They render a number of turns that is linear in `turns`.
Transcript transcribe(const ChatFormat& format, const Conversation& turns, const nlohmann::ordered_json& variables,
                      TranscriptNeeds needs);

// With the template's opening of an answer, unless the last turn is the assistant's already.
std::string transcribe_prompt(const ChatFormat& format, const Conversation& turns,
                              const nlohmann::ordered_json& variables);

}  // namespace preftune::data
