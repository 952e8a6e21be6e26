#include "rl/rewards.h"

#include "base/log.h"
#include "base/secrets.h"
#include "generate/completion_text.h"

namespace preftune::rl {

TextRewards::TextRewards(const runtime::Runtime& runtime, const job::JobSettings& settings, const job::Models& models,
                         const data::Example& example, int64_t longest_prompt)
    : world_(runtime.world()), tokenizer_(models.policy.encoder->tokenizer()), settings_(settings.online->rewards) {
  if (!settings_.program.command.empty()) {
    log_info("reward     {:g} x `{}`", settings_.program_weight, without_secrets(settings_.program.command));
    world_.on_first_rank([&] { program_.emplace(settings_.program); });
  }
  const std::optional<load::ModelSource>& model = models.reward_model;
  if (!model) return;
  const RewardModelSettings scoring = RewardModelSettings::of(settings, model->config, longest_prompt);
  log_info("reward     {:g} x {}, which reads up to {} tokens of a text", settings_.model_weight, model->name,
           format_count(scoring.limits.row));
  model_.emplace(runtime, *model, scoring);
  const std::string sample = reward_sample(example.columns, "An answer.");
  try {
    model_->score({&sample, 1});
  } catch (const train::RewardError& failure) {
    world_.run_and_agree([&] { throw InputError("{}", failure.what()); });
  }
}

// The other ranks wait with no time limit, because the program has its own.
void TextRewards::with_program(const std::function<void(RewardCommand&)>& work) {
  if (settings_.program.command.empty()) return;
  std::string fault;
  world_.on_first_rank([&] {
    try {
      work(*program_);
    } catch (const train::RewardError& failure) {
      fault = failure.what();
    }
  });
  if (fault = world_.all().broadcast_text(fault); !fault.empty()) throw train::RewardError("{}", fault);
}

void TextRewards::refuse_surplus() { with_program(&RewardCommand::refuse_surplus); }

void TextRewards::finish() { with_program(&RewardCommand::finish); }

std::vector<double> TextRewards::ask_program(std::span<const std::string> samples) {
  std::vector<double> rewards(samples.size());
  with_program([&](RewardCommand& program) { rewards = program.score(samples); });
  world_.all().broadcast(std::as_writable_bytes(std::span(rewards)));
  return rewards;
}

double TextRewards::assign(const data::Batch& rows) {
  std::vector<std::string> samples;
  std::vector<data::Rollout*> rollouts;
  for (data::Example* row : rows) {
    for (data::Completion& completion : row->completions) {
      samples.push_back(
          reward_sample(row->columns, generate::completion_text(tokenizer_, row->prompt, completion.tokens)));
      rollouts.push_back(&completion.rollout.value());
      rollouts.back()->reward = 0;
    }
  }
  const auto add = [&](double weight, const std::vector<double>& rewards) {
    for (size_t i = 0; i < rollouts.size(); ++i) rollouts[i]->reward += weight * rewards[i];
  };
  // A reward model has tokens of its own and repeats nothing, so what it needs is what its operations count.
  const double flops_before = world_.timers().totals().flops;
  if (model_) add(settings_.model_weight, model_->score(samples));
  if (!settings_.program.command.empty()) add(settings_.program_weight, ask_program(samples));
  double flops = world_.timers().totals().flops - flops_before;
  world_.all().sum(std::span(&flops, 1));
  return flops;
}

}  // namespace preftune::rl
