// Finds what the assistant says in the text that a chat template makes of a conversation.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "base/range.h"
#include "text/chat_template.h"

namespace preftune {

// The bytes that the template's generation blocks write. Where it has none, those of each assistant turn, without its
// opening and with its end. Throws InputError, which does not name the place.
std::vector<Range> assistant_bytes(const ChatTemplate& chat_template, const nlohmann::ordered_json& messages,
                                   const nlohmann::ordered_json& variables);

}  // namespace preftune
