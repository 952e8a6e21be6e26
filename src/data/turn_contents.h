// Checks that a text holds all that the user gave for a turn.
#pragma once

#include <string>
#include <string_view>

#include "data/conversation.h"

namespace preftune::data {

// Looks for turn after turn, each behind the one before.
class TurnSearch {
 public:
  explicit TurnSearch(std::string_view text) : rest_(text) {}

  // What the text lacks of this turn, such as "its reasoning". Empty if it has all.
  std::string lacks(const Turn& turn);

  // What follows all that was found.
  std::string_view rest() const { return rest_; }

 private:
  bool find(std::string_view piece);
  bool find(const ToolCall& call);

  std::string_view rest_;
  std::string_view turn_;  // From where the turn is sought. Templates order a turn's pieces as they like.
};

// As a template's `trim` leaves it.
std::string_view stripped(std::string_view text);

// A text's own reasoning with its tags and the spaces after them, and the answer that follows. The first may be empty.
std::pair<std::string_view, std::string_view> split_reasoning(std::string_view text);

}  // namespace preftune::data
