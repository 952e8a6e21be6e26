#include "train/needed_flops.h"

#include "train/batch_runner.h"

namespace preftune::train {

// Without the last `unread` tokens of each answer.
nn::Flops NeededFlops::in_blocks(const data::Example& row, int64_t unread) const {
  nn::TextLengths text{.prompt = std::ssize(row.prompt)};
  for (const data::Completion& answer : row.completions) text.completions.push_back(std::ssize(answer) - unread);
  return decoder_.flops(text);
}

nn::Flops NeededFlops::count(const data::Example& row, const objectives::Outputs& outputs) const {
  int64_t targets = outputs.scored == data::Scored::kPromptsAndCompletions ? std::ssize(row.prompt) - 1 : 0;
  for (const data::Completion& answer : row.completions) targets += targets_of(answer, outputs.scored);
  const nn::Flops heads = (outputs.tokens ? decoder_.token_head_flops() : nn::Flops{}) +
                          (outputs.scalars ? decoder_.scalar_head_flops() : nn::Flops{});
  return in_blocks(row, 0) + heads * static_cast<double>(targets);
}

// The first tokens of all answers are drawn from the same logits.
double NeededFlops::sampling(const data::Example& row) const {
  int64_t logit_rows = 1;
  for (const data::Completion& answer : row.completions) logit_rows += answer.loss_tokens() - 1;
  return (in_blocks(row, 1) + decoder_.token_head_flops() * static_cast<double>(logit_rows)).forward();
}

}  // namespace preftune::train
