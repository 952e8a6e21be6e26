// Finds the prompt and the two answers in a row of preference data, whether they are strings or conversations, and
// whether the prompt has a column of its own or is the beginning that both sides share.
#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "text/chat_template.h"

namespace preftune {

struct PairText {
  std::string prompt;
  std::array<std::string, 2> whole;  // The prompt joined with the chosen, and with the rejected answer.
  bool templated = false;            // A chat template wrote these texts, special tokens and all.
};

// `chat_template` is null if the model has none. Throws InputError, which does not name the place.
PairText pair_text(const nlohmann::ordered_json& row, const ChatTemplate* chat_template);

// Throws InputError unless `messages`, from the column `name`, is a list of objects that each have a role.
void check_conversation(const nlohmann::ordered_json& messages, const std::string& name);

}  // namespace preftune
