#include "plan/stand_ins.h"

#include <algorithm>

#include "plan/worst_case.h"

namespace preftune::plan {

generate::StandInSampler stand_in_sampler(const generate::GenerationSettings& settings, bool decodes_once) {
  generate::SampledToken run{.copies = std::max<int64_t>(1, settings.max_new_tokens - (decodes_once ? 1 : 0))};
  while (std::ranges::count(settings.end_tokens, run.token) > 0) ++run.token;
  return [run](bool /*decodes*/, std::span<generate::SampledToken> drawn) { std::ranges::fill(drawn, run); };
}

void StandInRewards::add_model(const load::Blueprint& blueprint, const rl::RewardModelSettings& settings) {
  longest_text_ = settings.limits.row;
  model_.emplace(rank_.place(), blueprint, settings.micro_batches(), longest_text_);
}

double StandInRewards::assign(const data::Batch& /*rows*/) {
  if (model_) {
    std::vector<data::Example> texts = fullest_micro_batch({.completions = 1, .longest_row = longest_text_},
                                                           rank_.layout(), model_->runner.settings().train_rows);
    const Expense before = rank_.spent();
    rl::final_scores(*model_, data::batch_of(texts));
    of_token_ = (rank_.spent() - before) * (1 / static_cast<double>(std::ssize(texts) * texts.front().tokens()));
  }
  spent_at_end_ = rank_.spent();
  return 0;
}

}  // namespace preftune::plan
