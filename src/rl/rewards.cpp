#include "rl/rewards.h"

#include <fmt/ranges.h>

#include <cmath>
#include <limits>
#include <set>
#include <sstream>
#include <utility>

#include "base/log.h"
#include "base/secrets.h"
#include "generate/completion_text.h"
#include "objectives/rollout.h"
#include "rl/response.h"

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
      tokenizer_(models.policy.encoder->tokenizer()),
      settings_(settings.online->rewards),
      state_(std::move(state)),
      needs_every_reward_(settings.objective.name == "ppo"),
      splits_reasoning_(has_response_template(models.policy.files)) {
  if (has_program()) {
    log_info("reward     {:g} x `{}`", settings_.program_weight, without_secrets(settings_.program.command));
    world_.on_first_rank([&] { program_.emplace(settings_.program); });
  }
  for (size_t i = 0; i < settings_.functions.paths.size(); ++i)
    log_info("reward     {:g} x {}", settings_.functions.weights[i], settings_.functions.paths[i]);
  try {
    if (has_functions()) on_first_rank([&] { functions_.emplace(settings_); });
    const std::optional<load::ModelSource>& model = models.reward_model;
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

// The other ranks wait with no time limit, because a program has its own.
void TextRewards::on_first_rank(const std::function<void()>& work) const {
  std::string fault;
  world_.on_first_rank([&] {
    try {
      work();
    } catch (const train::RewardError& failure) {
      fault = failure.what();
    }
  });
  if (fault = world_.all().broadcast_text(fault); !fault.empty()) throw train::RewardError("{}", fault);
}

void TextRewards::with_programs(void (RewardCommand::*work)()) {
  if (has_functions()) on_first_rank([&] { (functions_->bridge().*work)(); });
  if (has_program()) on_first_rank([&] { (*program_.*work)(); });
}

void TextRewards::refuse_surplus() { with_programs(&RewardCommand::refuse_surplus); }

void TextRewards::finish() { with_programs(&RewardCommand::finish); }

std::vector<RewardAnswer> TextRewards::ask(const std::function<std::vector<std::string>()>& program) const {
  std::string text;
  on_first_rank([&] { text = fmt::to_string(fmt::join(program(), "\n")); });
  std::vector<RewardAnswer> answers;
  std::istringstream lines(world_.all().broadcast_text(text));
  for (std::string line; std::getline(lines, line);) answers.push_back(RewardAnswer::parse(line).value());
  return answers;
}

// The only source needs no curve beside that of `reward`.
std::string TextRewards::name_of_source(const char* key) const {
  return has_functions() || (has_program() && model_) ? key : "";
}

void TextRewards::add_functions(const std::vector<std::string>& samples, int64_t group,
                                std::span<data::Rollout* const> rollouts) {
  std::vector<RewardAnswer> answers = ask([&] { return functions_->score(samples, group, state_()); });
  const std::vector<double>& weights = settings_.functions.weights;
  for (size_t i = 0; i < rollouts.size(); ++i) {
    for (size_t function = 0; function < weights.size(); ++function) {
      const auto& [name, reward] = answers[i].rewards.at(function);
      add_reward(*rollouts[i], name, weights[function], reward);
    }
    rollouts[i]->logged_metrics = std::move(answers[i].metrics);
    rollouts[i]->logged_columns = std::move(answers[i].columns);
  }
}

void TextRewards::add_program(const std::vector<std::string>& samples, std::span<data::Rollout* const> rollouts) {
  const std::vector<RewardAnswer> answers = ask([&] { return program_->score(samples); });
  std::set<std::string> names;
  for (size_t i = 0; i < rollouts.size(); ++i) {
    for (const auto& [name, reward] : answers[i].rewards) {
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

void TextRewards::check_all_rewarded(const std::vector<std::string>& samples,
                                     std::span<data::Rollout* const> rollouts) {
  for (size_t i = 0; i < rollouts.size(); ++i) {
    if (!std::isnan(rollouts[i]->reward)) continue;
    if (needs_every_reward_) {
      throw train::RewardError(
          "every reward of a sample is None or null, but ppo needs a number for each. Give one, or use grpo or rloo.\n"
          "  The sample: {:.2000}",
          samples[i]);
    }
    if (std::exchange(has_warned_of_none_, true)) return;
    log_warning("every reward of a sample is None or null. Such samples have no advantage. The first: {:.500}",
                samples[i]);
  }
}

double TextRewards::assign(const data::Batch& rows) {
  std::vector<std::string> texts;    // For the reward model.
  std::vector<std::string> samples;  // With their ids.
  std::vector<std::string> for_functions;
  std::vector<data::Rollout*> rollouts;
  for (data::Example* row : rows) {
    for (data::Completion& completion : row->completions) {
      const std::string text = generate::completion_text(tokenizer_, row->prompt, completion.tokens);
      if (model_) texts.push_back(reward_sample(row->columns, text));
      samples.push_back(reward_sample(row->columns, text, completion.tokens));
      if (has_functions()) {
        const auto response =
            splits_reasoning_ ? split_response(tokenizer_, row->prompt, completion.tokens) : std::nullopt;
        for_functions.push_back(response ? with_response(samples.back(), *response) : samples.back());
      }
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
  if (has_functions()) add_functions(for_functions, std::ssize(rows.front()->completions), rollouts);
  if (has_program()) add_program(samples, rollouts);
  check_all_rewarded(samples, rollouts);
  double flops = world_.timers().totals().flops - flops_before;
  world_.all().sum(std::span(&flops, 1));
  return flops;
}

objectives::Metrics reward_metrics(const data::Batch& rows) {
  std::map<std::string, std::vector<double>> rewards;
  std::map<std::string, std::vector<double>> logged;
  for (const data::Example* row : rows) {
    for (const data::Completion& completion : row->completions) {
      for (const auto& [name, value] : completion.rollout.value().named_rewards) rewards[name].push_back(value);
      for (const auto& [name, value] : completion.rollout.value().logged_metrics) logged[name].push_back(value);
    }
  }
  objectives::Metrics metrics;
  for (const auto& [name, values] : rewards) {
    const objectives::Spread spread(values);
    metrics["rewards/" + name + "/mean"] = spread.mean;
    metrics["rewards/" + name + "/std"] = spread.deviation();
  }
  for (const auto& [name, values] : logged) metrics.emplace(name, objectives::Spread(values).mean);
  return metrics;
}

}  // namespace preftune::rl
