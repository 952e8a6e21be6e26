#include "base/secrets.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>

#include "base/ascii.h"

namespace preftune::inline base {
namespace {

// With the dash, so that a flag such as --api-key counts as a name.
constexpr std::string_view kNameLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";
constexpr std::string_view kWordEnds = " \t\r\n;&|<>)";

struct Secret {
  size_t begin = 0;
  size_t end = 0;
  std::string value;     // Without quotes.
  std::string variable;  // If the value only names one.
  bool may_be_setting = false;
};

bool names_a_secret(std::string_view name) {
  std::string lower = lower_case(name);
  // TOKENIZERS_PARALLELISM and --tokenizer are about no token.
  for (size_t at = 0; (at = lower.find("tokeniz")) != std::string::npos;) lower[at] = ' ';
  constexpr auto kWords = std::to_array<std::string_view>({"key", "token", "secret", "password", "passwd"});
  return std::ranges::any_of(kWords, [&](std::string_view word) { return lower.find(word) != std::string::npos; });
}

// Such as MAX_TOKENS or --answer_key, and not JUDGE_KEY, --token or --api-key.
bool may_name_a_setting(std::string_view name) {
  const std::string lower = lower_case(name);
  const auto has = [&](std::string_view word) { return lower.find(word) != std::string::npos; };
  if (std::ranges::any_of(std::array{"secret", "passw", "api", "auth", "access"}, has)) return false;
  return has("tokens") || has("keyword") || (lower.starts_with('-') && lower != "--key" && lower != "--token");
}

// The name in $NAME or ${NAME}, perhaps in double quotes. Empty if the word is anything else.
std::string_view variable_named_by(std::string_view word) {
  if (word.size() > 2 && word.front() == '"' && word.back() == '"') word = word.substr(1, word.size() - 2);
  if (!word.starts_with('$')) return {};
  word = word.starts_with("${") && word.ends_with('}') ? word.substr(2, word.size() - 3) : word.substr(1);
  return word.find_first_not_of(kNameLetters.substr(0, kNameLetters.size() - 1)) == word.npos ? word : "";
}

// Reads a shell word from `begin`. `quote` is one that is open there, as in env "KEY=a b", or else 0. Where quotes are
// nested or never closed, the word is taken to be longer rather than shorter.
Secret read_shell_word(std::string_view text, size_t begin, char quote) {
  Secret word{begin, begin};
  bool in_escaped_quotes = false;  // As in sh -c "cd x; KEY=\"a b\" program".
  int brackets = 0;                // Of $(...) and ${...}.
  for (size_t& at = word.end; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\' && quote != '\'' && at + 1 < text.size()) {
      if (text[++at] == '"' && quote == 0) in_escaped_quotes = !in_escaped_quotes;
      if (text[at] != '"' || quote != 0) word.value += text[at];
    } else if (letter == quote) {
      quote = 0;
    } else if (quote == 0 && (letter == '\'' || letter == '"' || letter == '`')) {
      quote = letter;
    } else if (quote == 0 && brackets == 0 && !in_escaped_quotes && kWordEnds.find(letter) != kWordEnds.npos) {
      break;
    } else {
      if (quote == 0 && (letter == '(' || letter == '{')) ++brackets;
      if (quote == 0 && (letter == ')' || letter == '}')) brackets = std::max(brackets - 1, 0);
      word.value += letter;
    }
  }
  return word;
}

std::vector<Secret> find_secrets(std::string_view text) {
  std::vector<Secret> secrets;
  for (size_t sign = text.find('='); sign != text.npos; sign = text.find('=', sign + 1)) {
    const size_t name = text.substr(0, sign).find_last_not_of(kNameLetters) + 1;
    if (!names_a_secret(text.substr(name, sign - name)) || text.substr(sign + 1).starts_with(kRedacted)) continue;
    const bool is_quoted = name > 0 && (text[name - 1] == '"' || text[name - 1] == '\'');
    Secret secret = read_shell_word(text, sign + 1, is_quoted ? text[name - 1] : '\0');
    if (secret.value.empty()) continue;
    secret.variable = variable_named_by(text.substr(secret.begin, secret.end - secret.begin));
    secret.may_be_setting = secret.variable.empty() && may_name_a_setting(text.substr(name, sign - name));
    sign = secret.end - 1;
    secrets.push_back(std::move(secret));
  }
  return secrets;
}

}  // namespace

std::string without_secrets(std::string_view command) {
  std::string shown;
  size_t done = 0;
  for (const Secret& secret : find_secrets(command)) {
    if (!secret.variable.empty()) continue;
    shown.append(command.substr(done, secret.begin - done)).append(kRedacted);
    done = secret.end;
  }
  return shown.append(command.substr(done));
}

std::string redacted_settings(std::string_view command) {
  std::string values;
  for (const Secret& secret : find_secrets(command)) {
    if (secret.may_be_setting) values += secret.value + "\n";
  }
  return values;
}

std::vector<std::string> secrets_in(std::string_view command) {
  std::vector<std::string> values;
  for (const Secret& secret : find_secrets(command)) {
    if (!secret.variable.empty()) {
      if (const char* value = std::getenv(secret.variable.c_str())) values.emplace_back(value);
      continue;
    }
    values.push_back(secret.value);
    // In sh -c 'KEY=a program', the secret is only the first word of what the quotes hold.
    const size_t end = secret.value.find_first_of(kWordEnds);
    if (end != std::string::npos && end > 0) values.push_back(secret.value.substr(0, end));
    // The other words there may hold further secrets.
    for (Secret& inner : find_secrets(secret.value)) values.push_back(std::move(inner.value));
  }
  std::ranges::stable_sort(values, std::greater(), &std::string::size);
  return values;
}

}  // namespace preftune::inline base
