// The assistant's turns as a chat template writes them when nothing follows, which is how the model produces them.
#pragma once

#include <string>

#include "data/chat_format.h"

namespace preftune::data {

// Of the turns from `first` on, which are all the assistant's. Each text begins where that of the turn before them
// ends. Only a few earlier turns are rendered with them, so the cost does not grow with the conversation.
class OwnTurns {
 public:
  OwnTurns(const ChatFormat& format, const Conversation& turns, size_t first, const nlohmann::ordered_json& variables);

  // The first `count` turns, and the opening of another.
  std::string opening(size_t count) const;
  // How much of an opening is not the beginning of the turn's reasoning.
  int64_t header_bytes(std::string_view opening) const;

  // The first `count` turns.
  std::string rendered(size_t count) const;
  // The same, with any reasoning that the template strips. Throws InputError if that still lacks something.
  std::string produced(size_t count) const;

 private:
  Conversation with(size_t count) const;
  std::string after_context(const Conversation& turns, bool add_generation_prompt) const;
  std::string with_reasoning_put_in(size_t count, const ReasoningTags& tags) const;

  const ChatFormat& format_;
  const Conversation& turns_;
  size_t first_;
  const nlohmann::ordered_json& variables_;
  Conversation context_;
};

}  // namespace preftune::data
