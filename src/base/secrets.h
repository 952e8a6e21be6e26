// Keeps the secrets in a user's shell line out of logs, recipes and checkpoints. A secret is the value of a
// NAME=value, where the name has "key", "token", "secret" or "password" in it, in any letter case.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace preftune::inline base {

inline constexpr std::string_view kRedacted = "<redacted>";

// With kRedacted for each secret. A value that only names a variable, such as $JUDGE_KEY, is no secret and stays.
std::string without_secrets(std::string_view command);

// The values that are redacted although their names may well be those of settings, such as --max_tokens.
std::string redacted_settings(std::string_view command);

// The secrets as a program receives them, without the shell's quotes, and with the values of such variables. The
// longest comes first.
std::vector<std::string> secrets_in(std::string_view command);

}  // namespace preftune::inline base
