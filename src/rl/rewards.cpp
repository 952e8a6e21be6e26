#include "rl/rewards.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>
#include <utility>

#include "base/log.h"
#include "base/secrets.h"
#include "rl/response.h"
#include "rl/reward_answer.h"

namespace preftune::rl {
namespace {

// As in TRL, a reward that is not given adds nothing, and the sum is NaN until one is. An empty name is not logged.
void add_reward(data::Rollout& sample, const std::string& name, double weight, double reward) {
  if (std::isnan(reward)) return;
  sample.reward = (std::isnan(sample.reward) ? 0 : sample.reward) + weight * reward;
  if (!name.empty() && !sample.named_rewards.emplace(name, reward).second)
    throw train::RewardError("two rewards have the name \"{}\". Rename the function, or reward_command's reward.",
                             name);
}

}  // namespace

TextRewards::TextRewards(const runtime::Runtime& runtime, const job::JobSettings& settings, const job::Models& models,
                         const data::Example& example, int64_t longest_prompt, std::function<TrainerState()> state)
    : world_(runtime.world()),
      settings_(settings.online->rewards),
      environment_(settings.online->environment),
      samples_(models.policy.encoder->tokenizer(), has_response_template(models.policy.files)),
      needs_every_reward_(settings.objective.name == "ppo") {
  announce();
  const std::optional<load::ModelSource>& model = models.reward_model;
  try {
    if (Programs::are_needed(*settings.online))
      programs_.emplace(runtime, *settings.online, samples_, std::move(state));
    if (!model && !has_program() && !has_functions() && environment_.command.empty()) {
      throw train::RewardError("{} has no get_reward method, so there is no reward. Add one, or set reward_funcs.",
                               environment_.factory);
    }
    if (!model) return;
    const RewardModelSettings scoring = RewardModelSettings::of(settings, model->config, longest_prompt);
    log_info("reward     {:g} x {}, which reads up to {} tokens of a text", settings_.model_weight, model->name,
             format_count(scoring.limits.row));
    model_.emplace(runtime, *model, scoring);
    const std::string sample = reward_sample(example.columns, "An answer.");
    model_->score({&sample, 1});
  } catch (const train::RewardError& failure) {
    world_.run_and_agree([&] { throw InputError("{}", failure.what()); });
  }
}

void TextRewards::announce() const {
  if (!environment_.command.empty()) log_info("episodes   with `{}`", without_secrets(environment_.command));
  if (!environment_.factory.empty()) log_info("episodes   with {}", environment_.factory);
  if (!environment_.tools.empty()) log_info("tools      {}", fmt::to_string(fmt::join(environment_.tools, ", ")));
  if (has_program())
    log_info("reward     {:g} x `{}`", settings_.program_weight, without_secrets(settings_.program.command));
  for (size_t i = 0; i < settings_.functions.paths.size(); ++i)
    log_info("reward     {:g} x {}", settings_.functions.weights[i], settings_.functions.paths[i]);
}

void TextRewards::refuse_surplus() {
  if (programs_) programs_->refuse_surplus();
}

void TextRewards::finish() {
  if (programs_) programs_->finish();
}

// The only source needs no curve beside that of `reward`.
std::string TextRewards::name_of_source(const char* key) const {
  const std::array sources{has_functions(), has_program(), model_.has_value(), !environment_.command.empty()};
  return std::ranges::count(sources, true) > 1 ? key : "";
}

// The rewards of environments follow those of the functions, and have the weight 1.
void TextRewards::add_functions(std::span<data::Rollout* const> rollouts) {
  const std::vector<double>& weights = settings_.functions.weights;
  for (size_t i = 0; i < rollouts.size(); ++i) {
    RewardAnswer answer = RewardAnswer::parse(programs_->rewards()[i].functions).value();
    for (size_t place = 0; const auto& [name, reward] : answer.rewards) {
      add_reward(*rollouts[i], name, place < weights.size() ? weights[place] : 1, reward);
      ++place;
    }
    rollouts[i]->logged_metrics = std::move(answer.metrics);
    rollouts[i]->logged_columns = std::move(answer.columns);
  }
}

void TextRewards::add_program(std::span<data::Rollout* const> rollouts) {
  std::set<std::string> names;
  for (size_t i = 0; i < rollouts.size(); ++i) {
    const RewardAnswer answer = RewardAnswer::parse(programs_->rewards()[i].command).value();
    for (const auto& [name, reward] : answer.rewards) {
      const auto own = settings_.named_weights.find(name);
      const double weight = settings_.program_weight * (own == settings_.named_weights.end() ? 1 : own->second);
      add_reward(*rollouts[i], name.empty() ? name_of_source("reward_command") : name, weight, reward);
      names.insert(name);
    }
  }
  if (std::exchange(has_checked_names_, true)) return;
  for (const auto& [name, weight] : settings_.named_weights) {
    if (!names.contains(name))
      log_warning("reward_weights names {}, which is in none of reward_command's first answers. Check the name.", name);
  }
}

void TextRewards::check_all_rewarded(const data::Batch& rows) {
  for (const data::Example* row : rows) {
    for (const data::Completion& sample : row->completions) {
      if (!std::isnan(sample.rollout->reward)) continue;
      if (needs_every_reward_) {
        throw train::RewardError(
            "every reward of a sample is None or null, but ppo needs a number for each. Give one, or use grpo or "
            "rloo.\n  The sample: {:.2000}",
            samples_.for_command(*row, sample));
      }
      if (std::exchange(has_warned_of_none_, true)) return;
      log_warning("every reward of a sample is None or null. Such samples have no advantage. The first: {:.500}",
                  samples_.for_command(*row, sample));
    }
  }
}

double TextRewards::assign(const data::Batch& rows) {
  std::vector<std::string> texts;  // For the reward model.
  std::vector<data::Rollout*> rollouts;
  for (data::Example* row : rows) {
    for (data::Completion& completion : row->completions) {
      if (model_) texts.push_back(samples_.for_model(*row, completion));
      rollouts.push_back(&completion.rollout.value());
      rollouts.back()->reward = std::numeric_limits<double>::quiet_NaN();
    }
  }
  // A reward model has tokens of its own and repeats nothing, so what it needs is what its operations count.
  const double flops_before = world_.timers().totals().flops;
  if (model_) {
    for (size_t i = 0; const double reward : model_->score(texts))
      add_reward(*rollouts[i++], name_of_source("reward_model"), settings_.model_weight, reward);
  }
  if (has_functions()) add_functions(rollouts);
  if (has_program()) add_program(rollouts);
  for (size_t i = 0; i < rollouts.size() && !environment_.command.empty(); ++i)
    add_reward(*rollouts[i], name_of_source("environment"), 1, rollouts[i]->episode.reward);
  check_all_rewarded(rows);
  double flops = world_.timers().totals().flops - flops_before;
  world_.all().sum(std::span(&flops, 1));
  return flops;
}

}  // namespace preftune::rl
