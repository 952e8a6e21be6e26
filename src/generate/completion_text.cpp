#include "generate/completion_text.h"

namespace preftune::generate {

std::string completion_text(const text::Tokenizer& tokenizer, const data::Tokens& prompt,
                            const data::Tokens& completion) {
  data::Tokens whole = prompt;
  whole.insert(whole.end(), completion.begin(), completion.end());
  const std::string before = tokenizer.decode(prompt, true);
  const std::string after = tokenizer.decode(whole, true);
  return after.starts_with(before) ? after.substr(before.size()) : tokenizer.decode(completion, true);
}

}  // namespace preftune::generate
