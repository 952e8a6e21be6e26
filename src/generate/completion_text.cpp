#include "generate/completion_text.h"

namespace preftune {

std::string completion_text(const Tokenizer& tokenizer, const Tokens& prompt, const Tokens& completion) {
  Tokens whole = prompt;
  whole.insert(whole.end(), completion.begin(), completion.end());
  const std::string before = tokenizer.decode(prompt, true);
  const std::string after = tokenizer.decode(whole, true);
  return after.starts_with(before) ? after.substr(before.size()) : tokenizer.decode(completion, true);
}

}  // namespace preftune
