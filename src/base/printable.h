// Text from files, programs and models, made safe for a terminal, which would obey its escape sequences.
#pragma once

#include <string>
#include <string_view>

namespace preftune::inline base {

// Writes each control character but the line feed and the tab as JSON does, "\u001b", so that JSON keeps its meaning.
// A byte that is not part of a UTF-8 character becomes "\x9b".
std::string printable(std::string_view text);

}  // namespace preftune::inline base
