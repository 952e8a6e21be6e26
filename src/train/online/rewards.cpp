#include "train/online/rewards.h"

#include <algorithm>

#include "base/log.h"
#include "base/secrets.h"

namespace preftune::train {

std::optional<load::ModelSource> open_reward_model(const parallel::World& world, const JobSettings& settings,
                                                   hf::ModelParts parts) {
  if (!settings.online || settings.online->rewards.model_path.empty()) return std::nullopt;
  const RewardSettings& rewards = settings.online->rewards;
  load::ModelSource source = load::open_model(world,
                                              {.name_or_path = rewards.model_path,
                                               .chat_template = rewards.model_chat_template,
                                               .load_in_4bit = rewards.model_in_4bit,
                                               .heads = load::Heads::kReward},
                                              parts);
  world.run_and_agree([&] { source.check_length(rewards.model_max_length.value_or(0), "reward_model_max_length"); });
  return source;
}

RewardModelSettings reward_model_settings(const JobSettings& settings, const spec::ModelSpec& reward_model,
                                          int64_t longest_prompt) {
  const int64_t limit = settings.data.limits.prompt;
  const int64_t prompt = limit < data::kNoLimit ? limit : std::max(data::kUsualPromptLength, longest_prompt);
  // Another tokenizer may need more tokens for the same text.
  const int64_t ample = 2 * (prompt + settings.online->generation.max_new_tokens);
  const int64_t longest =
      settings.online->rewards.model_max_length.value_or(std::min(ample, reward_model.longest_text.value_or(ample)));
  return {{.row = longest, .prompt = longest / 2}, settings.eval_rows_per_micro_batch};
}

Rewards::Rewards(const runtime::Runtime& runtime, const JobSettings& settings,
                 const std::optional<load::ModelSource>& model, const std::string& example, int64_t longest_prompt)
    : world_(runtime.world()), settings_(settings.online->rewards) {
  if (!settings_.program.command.empty()) {
    log_info("reward     {:g} x `{}`", settings_.program_weight, without_secrets(settings_.program.command));
    world_.on_first_rank([&] { program_.emplace(settings_.program); });
  }
  if (!model) return;
  const RewardModelSettings scoring = reward_model_settings(settings, model->config, longest_prompt);
  log_info("reward     {:g} x {}, which reads up to {} tokens of a text", settings_.model_weight, model->name,
           format_count(scoring.limits.row));
  model_.emplace(runtime.place(), load::Blueprint(*model), scoring);
  model_->load(runtime, *model);
  try {
    model_->score({&example, 1});
  } catch (const rl::RewardError& failure) {
    world_.run_and_agree([&] { throw InputError("{}", failure.what()); });
  }
}

// The other ranks wait with no time limit, because the program has its own.
void Rewards::with_program(const std::function<void(rl::RewardCommand&)>& work) {
  if (settings_.program.command.empty()) return;
  std::string fault;
  world_.on_first_rank([&] {
    try {
      work(*program_);
    } catch (const rl::RewardError& failure) {
      fault = failure.what();
    }
  });
  if (fault = world_.all().broadcast_text(fault); !fault.empty()) throw rl::RewardError("{}", fault);
}

void Rewards::refuse_surplus() { with_program(&rl::RewardCommand::refuse_surplus); }

void Rewards::finish() { with_program(&rl::RewardCommand::finish); }

std::vector<double> Rewards::ask_program(std::span<const std::string> samples) {
  std::vector<double> rewards(samples.size());
  with_program([&](rl::RewardCommand& program) { rewards = program.score(samples); });
  world_.all().broadcast(std::as_writable_bytes(std::span(rewards)));
  return rewards;
}

std::vector<double> Rewards::of(std::span<const std::string> samples) {
  std::vector<double> totals(samples.size());
  const auto add = [&](double weight, const std::vector<double>& rewards) {
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += weight * rewards[i];
  };
  if (model_) add(settings_.model_weight, model_->score(samples));
  if (!settings_.program.command.empty()) add(settings_.program_weight, ask_program(samples));
  return totals;
}

}  // namespace preftune::train
