// The text between two turns of the model in an episode. The history is never rendered again, since a template may
// rewrite it. The new messages are rendered after a stand-in for the model's turn, and what follows that is taken.
#pragma once

#include <string>
#include <string_view>

#include "data/chat_format.h"

namespace preftune::data {

// The rest of the model's turn, then `messages`, which may be none, and the opening of its next turn. `end_token` is
// the text of the special token with which the model ended its turn, or else empty. Throws InputError.
std::string observation_text(const ChatFormat& format, const Conversation& messages,
                             const nlohmann::ordered_json& variables, std::string_view end_token);

}  // namespace preftune::data
