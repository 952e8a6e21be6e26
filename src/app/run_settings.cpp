#include "app/run_settings.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"
#include "base/log.h"
#include "base/secrets.h"
#include "io/digest.h"

namespace preftune::app {
namespace {

// transformers' `true` means the last checkpoint.
std::string resume_setting(const cli::Options& options) {
  const std::string value = options.text("resume_from_checkpoint");
  if (value == "true" || value == "True") return "auto";
  return value == "false" || value == "False" ? "" : value;
}

// A run's identity has the rows, the models and the adapter themselves, and the batch size and the length as resolved.
// So their options are left out of it, as are those that only say where and how fast the run is computed. Any other
// option counts, so that a new one cannot be forgotten.
constexpr std::string_view kIndirectGroups[] = {"Data",     "Rows",   "LoRA and QLoRA", "Batches",
                                                "Hardware", "Layout", "Output"};
constexpr std::string_view kDecisiveInThem = "shuffle loss_watchdog_threshold loss_watchdog_patience";
constexpr std::string_view kIndirect =
    "model_name_or_path model_revision tokenizer_name_or_path chat_template chat_template_kwargs special_tokens "
    "ref_model_name_or_path "
    "teacher_model_name_or_path teacher_model_revision teacher_load_in_4bit teacher_load_in_8bit "
    "reward_model_path reward_model_chat_template reward_model_load_in_4bit reward_workers reward_timeout "
    "max_reset_length environment_cohorts ds3_gather_for_generation max_concurrent_samples offload_optimizer";
// These may change on a resume. So may the commands, so that a program which has failed can be mended.
constexpr std::string_view kAdjustableGroups[] = {"Optimizer", "Evaluation", "Output"};

// A new credential makes no other run, but a new setting does. The checksum is too short to give a value away.
std::string comparable_command(const std::string& command) {
  const std::string hidden = redacted_settings(command);
  return without_secrets(command) + (hidden.empty() ? "" : " # checksum " + io::sha256(hidden).substr(0, 4));
}

void read_decisive(const cli::Options& options, job::RunSettings& settings) {
  for (const cli::OptionGroup& group : cli::option_groups()) {
    const bool is_indirect = std::ranges::count(kIndirectGroups, group.title) > 0;
    for (const cli::Option& option : group.options) {
      if ((option.commands & cli::kTrain) == 0 || !options.applies(option)) continue;
      if (is_indirect ? !cli::is_listed(kDecisiveInThem, option.name) : cli::is_listed(kIndirect, option.name))
        continue;
      const std::string name(option.name);
      const bool is_command = name == "reward_command" || name == "environment_command";
      settings.decisive[name] =
          is_command ? comparable_command(options.text(name)) : job::canonical_setting(options.text(name));
      if (is_command || std::ranges::count(kAdjustableGroups, group.title) > 0) settings.adjustable.insert(name);
    }
  }
}

void read_limits(const cli::Options& options, job::RunSettings& settings) {
  const std::string limit = options.text("time_limit_minutes");
  settings.stops_before_allocation_ends = limit == "auto";
  if (limit != "auto" && limit != "no") settings.time_limit_minutes = options.number("time_limit_minutes");
  settings.loss_watchdog_patience = options.integer("loss_watchdog_patience");
  if (options.given("loss_watchdog_threshold")) {
    settings.loss_watchdog_threshold = options.number("loss_watchdog_threshold");
  } else if (options.changed("loss_watchdog_patience")) {
    options.refuse("loss_watchdog_patience", "but loss_watchdog_threshold is not set. Set it too.");
  }
}

job::TrackerSettings tracker_settings(const cli::Options& options) {
  if (options.text("mlflow_tracking_uri").find_first_of("@=") != std::string::npos) {
    throw InputError(
        "mlflow_tracking_uri has a user or a query, so recipe.yaml might record a credential. Export it as "
        "MLFLOW_TRACKING_URI instead.");
  }
  job::TrackerSettings settings{.names = split_words(options.text("report_to")),
                                .python = options.text("python"),
                                .run_name = options.text("run_name"),
                                .logs_completions = options.boolean("log_completions")};
  std::erase(settings.names, "tensorboard");
  for (const std::string key :
       {"wandb_project", "wandb_entity", "wandb_mode", "mlflow_tracking_uri", "mlflow_experiment_name"}) {
    if (!options.given(key)) continue;
    settings.variables[key] = options.text(key);
    if (std::ranges::count(settings.names, key.substr(0, key.find('_'))) == 0)
      log_warning("{} has no effect, because report_to does not have {}.", key, key.substr(0, key.find('_')));
  }
  return settings;
}

void read_reports(const cli::Options& options, job::RunSettings& settings) {
  if (cli::is_listed(options.text("report_to"), "tensorboard")) {
    settings.tensorboard_dir = options.given("logging_dir") ? std::filesystem::path(options.text("logging_dir"))
                                                            : settings.output_dir / "runs";
  }
  settings.trackers = tracker_settings(options);
  settings.logs_timers = options.boolean("log_timers") || options.boolean("profile");
  if (options.boolean("profile")) {
    settings.profiled_steps = options.integer("profile_steps");
  } else if (options.changed("profile_steps")) {
    options.refuse("profile_steps", "but profile is not set. Set it too.");
  }
}

}  // namespace

job::Interval interval(const std::string& strategy, double steps) {
  if (strategy == "no") return {};
  return {strategy == "epoch" ? job::Interval::Unit::kEpoch : job::Interval::Unit::kSteps, steps};
}

job::RunSettings run_settings(const cli::Options& options) {
  job::RunSettings settings{.output_dir = options.required("output_dir"),
                            .overwrite_output_dir = options.boolean("overwrite_output_dir"),
                            .resume_from_checkpoint = resume_setting(options),
                            .save_dtype = options.dtype_unless_auto("save_dtype"),
                            .logging = interval("steps", options.number("logging_steps")),
                            .saving = interval(options.text("save_strategy"), options.number("save_steps"))};
  if (options.given("save_total_limit") && options.integer("save_total_limit") > 0)
    settings.save_total_limit = options.integer("save_total_limit");
  if (options.given("save_minutes")) settings.save_minutes = options.number("save_minutes");
  if (const std::string wish = options.text("save_in_background"); wish != "auto")
    settings.save_in_background = wish == "true";
  settings.allows_changed_resume = options.text("changed_resume") == "allow";
  read_decisive(options, settings);
  settings.saves_only_model = options.boolean("save_only_model");
  settings.saves_final_model = options.boolean("save_final_model");
  read_limits(options, settings);
  read_reports(options, settings);
  return settings;
}

}  // namespace preftune::app
