#include "app/online_settings.h"

#include <utility>

#include "app/sampling_settings.h"
#include "base/error.h"
#include "base/secrets.h"

namespace preftune::app {
namespace {

constexpr int kMostWorkers = 1024;  // They all run on one host.

std::vector<double> reward_weights(const cli::Options& options, size_t sources) {
  std::vector<double> weights;
  for (const std::string& word : split_words(options.text("reward_weights"))) {
    const std::optional<double> weight = cli::parse_number(word);
    if (!weight) options.refuse("reward_weights", "but must hold numbers.");
    weights.push_back(*weight);
  }
  if (weights.empty()) weights.assign(sources, 1);
  if (weights.size() != sources) {
    options.refuse("reward_weights", sources == 1 ? "but there is one reward. Give one weight, or none."
                                                  : "but needs two: the reward model's, and then the program's.");
  }
  return weights;
}

job::RewardSettings reward_settings(const cli::Options& options) {
  if (options.integer("reward_workers") > kMostWorkers)
    options.refuse("reward_workers", fmt::format("but may be at most {}.", kMostWorkers));
  job::RewardSettings settings{
      .model_path = options.text("reward_model_path"),
      .model_max_length = options.integer_unless_auto("reward_model_max_length"),
      .model_chat_template = options.text("reward_model_chat_template"),
      .model_in_4bit = options.boolean("reward_model_load_in_4bit"),
      .program = {options.text("reward_command"), static_cast<int>(options.integer("reward_workers")),
                  options.number("reward_timeout")}};
  const bool has_model = !settings.model_path.empty();
  const bool has_program = !settings.program.command.empty();
  const bool needs_rewards = options.command() == cli::kTrain || options.command() == cli::kEval;
  if (needs_rewards && settings.program.command.find(kRedacted) != std::string::npos) {
    options.refuse("reward_command",
                   "but a secret was left out when that was recorded. Give --reward_command again. To keep it in a "
                   "recipe, export the secret, and name its variable: JUDGE_KEY=$JUDGE_KEY.");
  }
  if (!has_model && !has_program) {
    if (!needs_rewards) return settings;
    throw InputError("{} needs a reward. Set reward_model_path, reward_command, or both.", options.text("objective"));
  }
  for (const char* name : {"reward_model_max_length", "reward_model_chat_template", "reward_model_load_in_4bit"}) {
    if (!has_model && options.changed(name)) options.refuse(name, "but there is no reward_model_path. Remove it.");
  }
  for (const char* name : {"reward_workers", "reward_timeout"}) {
    if (!has_program && options.changed(name)) options.refuse(name, "but there is no reward_command. Remove it.");
  }
  if (settings.model_max_length == 1)
    options.refuse("reward_model_max_length", "but a prompt and an answer need a token each.");
  const std::vector<double> weights = reward_weights(options, has_model && has_program ? 2 : 1);
  settings.model_weight = has_model ? weights.front() : 0;
  settings.program_weight = has_program ? weights.back() : 0;
  return settings;
}

}  // namespace

job::OnlineSettings online_settings(const cli::Options& options, runtime::LayoutSettings& layout) {
  const bool grouped = options.text("objective") == "grpo";
  job::OnlineSettings settings{.generation = generation_settings(options),
                               .group = options.integer("num_generations"),
                               .updates = {.epochs = options.integer(grouped ? "num_iterations" : "num_ppo_epochs"),
                                           .mini_batches = options.integer("num_mini_batches")},
                               .rewards = reward_settings(options)};
  if (grouped && settings.group < 2)
    options.refuse("num_generations", "but an answer is judged against the others to its prompt. Use at least 2.");
  if (options.given("mini_batch_size")) {
    if (options.changed("num_mini_batches"))
      options.refuse("mini_batch_size", "and num_mini_batches is set too. Keep one of the two.");
    settings.updates.mini_batch_size = options.integer("mini_batch_size");
  }
  if (const std::optional<int64_t> samples = options.integer_unless_auto("global_batch_size");
      samples && *samples % settings.group != 0) {
    const int64_t above = round_up(*samples, settings.group);
    options.refuse("global_batch_size",
                   fmt::format("but it counts samples, and num_generations is {}. Use {}{}.", settings.group,
                               above > settings.group ? fmt::format("{} or ", above - settings.group) : "", above));
  }
  layout.concurrent_samples = std::exchange(settings.generation.most_sequences, std::nullopt);
  if (options.text("ds3_gather_for_generation") != "auto")
    layout.gathers_to_sample = options.boolean("ds3_gather_for_generation");
  return settings;
}

}  // namespace preftune::app
