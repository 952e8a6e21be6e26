#include "app/online_options.h"

#include <array>
#include <utility>

#include "app/sampling_options.h"
#include "base/error.h"
#include "base/secrets.h"

namespace preftune::app {
namespace {

using enum ValueKind;

constexpr int kMostWorkers = 1024;  // They all run on one host.

// clang-format off
constexpr auto kOnline = std::to_array<Option>({
    {"reward_model_path", kText, "", kRecipe, "A reward model: a folder or a Hub name. It may have another tokenizer.",
     "", "", "ppo grpo"},
    {"reward_model_max_length", kSize, "auto", kRecipe,
     "The longest text that it reads, in its own tokens. auto: twice max_prompt_length plus twice "
     "max_completion_length.", "auto", "", "ppo grpo"},
    {"reward_model_chat_template", kText, "", kRecipe, "A Jinja file, in place of the reward model's own template.", "",
     "", "ppo grpo"},
    {"reward_model_load_in_4bit", kBoolean, "false", kRecipe, "Quantise the reward model while it loads.", "", "",
     "ppo grpo"},
    {"reward_command", kText, "", kRecipe,
     "A shell line that reads a JSON line for each sample, and writes a line with its reward.", "", "", "ppo grpo"},
    {"reward_workers", kSize, "1", kRecipe, "Copies of reward_command that run at once.", "", "", "ppo grpo"},
    {"reward_timeout", kPositive, "300", kRecipe, "Seconds that reward_command may take for one sample.", "", "",
     "ppo grpo"},
    {"reward_weights", kList, "", kRecipe, "The weight of the reward model, and then of the program. By default 1.", "",
     "", "ppo grpo"},
    {"num_ppo_epochs", kSize, "4", kRecipe, "Passes over a step's samples.", "", "ppo_epochs", "ppo"},
    {"num_mini_batches", kSize, "1", kRecipe, "Updates in each such pass.", "", "", "ppo"},
    {"mini_batch_size", kSize, "", kRecipe, "Samples in an update, in place of num_mini_batches.", "", "", "ppo"},
    {"num_iterations", kSize, "1", kRecipe, "Updates on a step's samples.", "", "", "grpo"},
    {"ds3_gather_for_generation", kWord, "auto", kRecipe,
     "Under ZeRO stage 3, gather all weights once for a step's sampling, and not for each token. auto: if they fit.",
     "auto true false", "", "ppo grpo"},
});
// clang-format on

std::vector<double> reward_weights(const Options& options, size_t sources) {
  std::vector<double> weights;
  for (const std::string& word : split_words(options.text("reward_weights"))) {
    const std::optional<double> weight = parse_number(word);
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

train::RewardSettings reward_settings(const Options& options) {
  if (options.integer("reward_workers") > kMostWorkers)
    options.refuse("reward_workers", fmt::format("but may be at most {}.", kMostWorkers));
  train::RewardSettings settings{
      .model_path = options.text("reward_model_path"),
      .model_max_length = options.integer_unless_auto("reward_model_max_length"),
      .model_chat_template = options.text("reward_model_chat_template"),
      .model_in_4bit = options.boolean("reward_model_load_in_4bit"),
      .program = {options.text("reward_command"), static_cast<int>(options.integer("reward_workers")),
                  options.number("reward_timeout")}};
  const bool has_model = !settings.model_path.empty();
  const bool has_program = !settings.program.command.empty();
  const bool needs_rewards = options.command() == kTrain || options.command() == kEval;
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

std::span<const Option> online_options() { return kOnline; }

train::OnlineSettings online_settings(const Options& options, runtime::LayoutSettings& layout) {
  const bool grouped = options.text("objective") == "grpo";
  train::OnlineSettings settings{.generation = generation_settings(options),
                                 .group = options.integer("num_generations"),
                                 .epochs = options.integer(grouped ? "num_iterations" : "num_ppo_epochs"),
                                 .mini_batches = options.integer("num_mini_batches"),
                                 .rewards = reward_settings(options)};
  if (grouped && settings.group < 2)
    options.refuse("num_generations", "but an answer is judged against the others to its prompt. Use at least 2.");
  if (options.given("mini_batch_size")) {
    if (options.changed("num_mini_batches"))
      options.refuse("mini_batch_size", "and num_mini_batches is set too. Keep one of the two.");
    settings.mini_batch_size = options.integer("mini_batch_size");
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
