#include "app/online_settings.h"

#include <fmt/ranges.h>

#include <utility>

#include "app/sampling_settings.h"
#include "base/error.h"
#include "base/number_text.h"
#include "base/secrets.h"

namespace preftune::app {
namespace {

constexpr int kMostWorkers = 1024;  // On one node.
constexpr int kMostCohorts = 1024;

// The weights that have no name are in TRL's order, with the program's last.
void read_reward_weights(const cli::Options& options, job::RewardSettings& settings) {
  const bool has_model = !settings.model_path.empty();
  const bool has_program = !settings.program.command.empty();
  std::vector<double> weights;
  for (const std::string& word : split_words(options.text("reward_weights"))) {
    const size_t equals = word.rfind('=');
    const bool is_named = equals != std::string::npos && equals > 0;
    const std::optional<double> weight = cli::parse_number(is_named ? word.substr(equals + 1) : word);
    if (!weight) options.refuse("reward_weights", "but must hold numbers.");
    if (!is_named) {
      weights.push_back(*weight);
    } else if (!has_program) {
      options.refuse("reward_weights", "but only reward_command's rewards are weighed by name. Give numbers in order.");
    } else if (!settings.named_weights.emplace(word.substr(0, equals), *weight).second) {
      options.refuse("reward_weights", "which names a reward twice. Keep one of the two.");
    }
  }
  std::vector<std::string> sources = settings.functions.paths;
  if (has_model) sources.insert(sources.begin(), "the reward model");
  if (has_program) sources.emplace_back("the program");
  if (weights.empty()) weights.assign(sources.size(), 1);
  if (sources.empty() && !weights.empty())
    options.refuse("reward_weights", "but the only reward is the environment's, whose weight is 1. Remove it.");
  if (weights.size() != sources.size()) {
    options.refuse("reward_weights", sources.size() == 1 ? "but there is one reward. Give one weight, or none."
                                                         : fmt::format("but needs {}, in this order: {}.",
                                                                       sources.size(), fmt::join(sources, ", ")));
  }
  settings.model_weight = has_model ? weights.front() : 0;
  settings.program_weight = has_program ? weights.back() : 0;
  settings.functions.weights.assign(weights.begin() + (has_model ? 1 : 0), weights.end() - (has_program ? 1 : 0));
}

void refuse_redacted(const cli::Options& options, const char* name) {
  if (options.text(name).find(kRedacted) == std::string::npos) return;
  options.refuse(name, fmt::format("but a secret was left out when that was recorded. Give --{} again. To keep it in a "
                                   "recipe, export the secret, and name its variable: JUDGE_KEY=$JUDGE_KEY.",
                                   name));
}

// TRL counts micro-batches. To sample several times for one update is to sample once, as the weights are the same.
int64_t updates_of_generation(const cli::Options& options) {
  if (!options.given("steps_per_generation")) return 1;
  const int64_t sampled = options.integer("steps_per_generation");
  const int64_t accumulated = options.integer("gradient_accumulation_steps");
  if (sampled % accumulated != 0 && accumulated % sampled != 0) {
    options.refuse("steps_per_generation",
                   fmt::format("but an update cannot span two rounds of sampling. Use a multiple of "
                               "gradient_accumulation_steps, which is {}.",
                               accumulated));
  }
  return ceil_div(sampled, accumulated);
}

int64_t sampling_rounds(const cli::Options& options) {
  if (!options.boolean("filter_groups")) {
    if (options.changed("max_num_gen_batches"))
      options.refuse("max_num_gen_batches", "but filter_groups is off. Set it too.");
    return 1;
  }
  if (options.integer("max_num_gen_batches") < 2)
    options.refuse("max_num_gen_batches", "which leaves filter_groups no batch to take groups from. Use at least 2.");
  return options.integer("max_num_gen_batches");
}

job::EnvironmentSettings environment_settings(const cli::Options& options) {
  job::EnvironmentSettings settings{.command = options.text("environment_command"),
                                    .tools = split_words(options.text("tools")),
                                    .factory = options.text("environment_factory")};
  if (!settings.is_set()) {
    for (const char* name : {"max_turns", "max_reset_length", "environment_cohorts"}) {
      if (options.changed(name))
        options.refuse(name, "but there are no tools, no environment_factory and no environment_command. Remove it.");
    }
    return settings;
  }
  if (!settings.command.empty() && settings.is_python()) {
    options.refuse(settings.tools.empty() ? "environment_factory" : "tools",
                   "but environment_command serves the episodes. Keep one of the two.");
  }
  if (options.text("stop_token") == "none" && !options.given("stop_token_id"))
    options.refuse("stop_token", "so no turn of an episode would end. Remove it, or set stop_token_id.");
  if (options.given("max_turns")) settings.max_turns = options.integer("max_turns");
  settings.cohorts = options.integer("environment_cohorts");
  if (settings.cohorts > kMostCohorts)
    options.refuse("environment_cohorts", fmt::format("but may be at most {}.", kMostCohorts));
  settings.max_reset_length = options.integer("max_reset_length");
  if (!std::in_range<int32_t>(settings.max_reset_length))
    options.refuse("max_reset_length", "but no model takes so long a prompt. Lower it.");
  return settings;
}

job::PassSettings pass_settings(const cli::Options& options) {
  job::PassSettings settings{.threshold = options.number("pass_threshold"), .reward = options.text("pass_reward")};
  const int64_t samples = options.integer("num_generations");
  for (const std::string& word : split_words(options.text("pass_at_k"))) {
    settings.ks.push_back(exact_number<int64_t>(word).value_or(0));
    if (settings.ks.back() < 1 || settings.ks.back() > samples)
      options.refuse("pass_at_k",
                     fmt::format("but must hold whole numbers from 1 to num_generations, which is {}.", samples));
  }
  for (const char* name : {"pass_threshold", "pass_reward"}) {
    if (settings.ks.empty() && options.changed(name)) options.refuse(name, "but pass_at_k is not set. Set it too.");
  }
  return settings;
}

job::RewardSettings reward_settings(const cli::Options& options, const job::EnvironmentSettings& environment) {
  if (options.integer("reward_workers") > kMostWorkers)
    options.refuse("reward_workers", fmt::format("but may be at most {}.", kMostWorkers));
  job::RewardSettings settings{
      .model_path = options.text("reward_model_path"),
      .model_max_length = options.integer_unless_auto("reward_model_max_length"),
      .model_chat_template = options.text("reward_model_chat_template"),
      .model_in_4bit = options.boolean("reward_model_load_in_4bit"),
      .program = {options.text("reward_command"), static_cast<int>(options.integer("reward_workers")),
                  options.number("reward_timeout")},
      .functions = {.paths = split_words(options.text("reward_funcs")), .python = options.text("python")}};
  const bool has_model = !settings.model_path.empty();
  const bool has_program = !settings.program.command.empty();
  const bool needs_rewards = options.command() == cli::kTrain || options.command() == cli::kEval;
  const bool has_functions = !settings.functions.paths.empty();
  const bool runs_python = has_functions || environment.is_python();
  if (needs_rewards) refuse_redacted(options, "reward_command");
  if (needs_rewards) refuse_redacted(options, "environment_command");
  if (needs_rewards && runs_python) refuse_redacted(options, "python");
  if (!has_model && !has_program && !has_functions && environment.command.empty() && environment.factory.empty()) {
    if (!needs_rewards) return settings;
    throw InputError("{} needs a reward. Set reward_funcs, reward_command or reward_model_path.",
                     options.text("objective"));
  }
  for (const char* name : {"reward_model_max_length", "reward_model_chat_template", "reward_model_load_in_4bit"}) {
    if (!has_model && options.changed(name)) options.refuse(name, "but there is no reward_model_path. Remove it.");
  }
  for (const char* name : {"reward_workers", "reward_timeout"}) {
    if (!has_program && !has_functions && !environment.is_set() && options.changed(name))
      options.refuse(name, "but there is no reward_command, and no reward_funcs. Remove it.");
  }
  if (runs_python && settings.functions.python.empty())
    options.refuse("python", "but Python functions need an interpreter. Try python3.");
  if (settings.model_max_length == 1)
    options.refuse("reward_model_max_length", "but a prompt and a completion need a token each.");
  read_reward_weights(options, settings);
  return settings;
}

}  // namespace

job::OnlineSettings online_settings(const cli::Options& options, runtime::LayoutSettings& layout) {
  const bool distils = options.text("objective") == "distill";
  const bool grouped = cli::is_listed("grpo rloo", options.text("objective"));
  const job::EnvironmentSettings environment = environment_settings(options);
  job::OnlineSettings settings{
      .generation = generation_settings(options),
      .group = options.integer("num_generations"),
      .updates = {.epochs = options.integer(grouped ? "num_iterations" : "num_ppo_epochs"),
                  .mini_batches = grouped ? updates_of_generation(options) : options.integer("num_mini_batches")},
      .rewards = distils ? job::RewardSettings{} : reward_settings(options, environment),
      .sampling_rounds = sampling_rounds(options),
      .environment = environment,
      .pass = pass_settings(options)};
  if (distils) settings.updates = {};
  if (grouped && settings.group < 2 && options.command() != cli::kEval)
    options.refuse("num_generations", "but a completion is judged against the others to its prompt. Use at least 2.");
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
