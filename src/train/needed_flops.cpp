#include "train/needed_flops.h"

#include "train/batch_runner.h"

namespace preftune::train {

// Without the last `unread` tokens of each answer.
nn::Flops NeededFlops::in_blocks(const data::Row& row, int64_t unread) const {
  nn::TextLengths text{.prompt = std::ssize(row.prompt)};
  for (const data::Tokens& answer : row.answers) text.completions.push_back(std::ssize(answer) - unread);
  return decoder_.flops(text);
}

nn::Flops NeededFlops::count(const data::Row& row, const objectives::Reading& reading) const {
  int64_t targets = reading.scored == data::Scored::kPromptsAndAnswers ? std::ssize(row.prompt) - 1 : 0;
  for (const data::Tokens& answer : row.answers) targets += targets_of(row, answer, reading.scored);
  const nn::Flops heads = (reading.tokens ? decoder_.token_head_flops() : nn::Flops{}) +
                          (reading.scalars ? decoder_.scalar_head_flops() : nn::Flops{});
  return in_blocks(row, 0) + heads * static_cast<double>(targets);
}

// The first tokens of all answers are drawn from the same logits.
double NeededFlops::sampling(const data::Row& row) const {
  const int64_t logit_rows = 1 + row.tokens() - std::ssize(row.prompt) - std::ssize(row.answers);
  return (in_blocks(row, 1) + decoder_.token_head_flops() * static_cast<double>(logit_rows)).forward();
}

}  // namespace preftune::train
