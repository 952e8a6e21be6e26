#include "app/run_options.h"

#include <fmt/format.h>

#include <array>
#include <cstdlib>

#include "app/read_settings.h"

namespace preftune {
namespace {

using enum ValueKind;

// clang-format off
constexpr auto kOutput = std::to_array<Option>({
    {"output_dir", kText, "trainer_output", kRecipe, "Where the model, the checkpoints and the metrics go."},
    {"overwrite_output_dir", kBoolean, "false", kRecipe | kMerge,
     "Replace the model and the checkpoints of an earlier run."},
    {"resume_from_checkpoint", kText, "", kRecipe,
     "A checkpoint, or auto: the newest whole one in output_dir, else a fresh start."},
    {"changed_resume", kWord, "auto", kRecipe,
     "What becomes of a resume with other settings. auto: other rows, models or objectives are refused, and other loss "
     "settings get a warning.", "auto refuse allow"},
    {"logging_steps", kSteps, "10", kRecipe, "Steps between lines of metrics.jsonl; below 1, a share of the run."},
    {"report_to", kList, "", kRecipe,
     "tensorboard or all: also write the metrics as TensorBoard's event files. Other trackers are unused."},
    {"logging_dir", kText, "", kRecipe, "Where those files go. Unset: the folder runs in output_dir."},
    {"profile", kBoolean, "false", kRecipe, "Write trace.json, and time each operation on a GPU too."},
    {"profile_steps", kSize, "3", kRecipe, "How many of the job's first steps the trace covers."},
    {"save_strategy", kWord, "steps", kRecipe, "When to write checkpoints. Unless no, the last step has one.",
     "steps epoch no"},
    {"save_steps", kSteps, "500", kRecipe, "Steps between checkpoints; below 1, a share of the run."},
    {"save_minutes", kPositive, "", kRecipe, "Also save when so many minutes have passed without a checkpoint."},
    {"save_in_background", kWord, "auto", kRecipe,
     "Copy the state to host memory, and write it while training goes on. auto: if it fits.", "auto true false"},
    {"save_dtype", kWord, "auto", kRecipe | kMerge,
     "The type of the written model. auto: that of the input model; fp32 for an adapter.",
     "auto fp32 bf16 fp16"},
    {"save_final_model", kBoolean, "true", kRecipe, "Write the tuned model at the end. A benchmark can do without."},
    {"save_total_limit", kCount, "", kRecipe,
     "If positive, keep only so many checkpoints. The newest and the best are always kept."},
    {"time_limit_minutes", kPositive, "auto", kRecipe,
     "Save and exit 75 within so many minutes of the start. auto: before SLURM_JOB_END_TIME, if that is set.", "auto no"},
    {"loss_watchdog_threshold", kPositive, "", kRecipe, "A step with a higher loss is skipped."},
    {"loss_watchdog_patience", kSize, "3", kRecipe, "So many such steps in a row end the run, with a checkpoint."},
    {"check", kBoolean, "false", kMerge, "Verify every checksum of the checkpoint."},
});
// clang-format on

// transformers' `true` means the last checkpoint.
std::string resume_setting(const Options& options) {
  const std::string value = options.text("resume_from_checkpoint");
  if (value == "true" || value == "True") return "auto";
  return value == "false" || value == "False" ? "" : value;
}

// Paths are left out, since a model is known by its fingerprint. A number has one spelling.
std::map<std::string, std::string> loss_settings(const Options& options) {
  std::map<std::string, std::string> settings;
  for (const Option& option : objective_options()) {
    if (option.kind == kText || (option.commands & options.command()) == 0 || !options.applies(option)) continue;
    std::string& value = settings[std::string(option.name)];
    for (const std::string& word : split_words(options.text(option.name))) {
      char* end = nullptr;
      const double number = std::strtod(word.c_str(), &end);
      value += (value.empty() ? "" : " ") + (*end == '\0' ? fmt::format("{}", number) : word);
    }
  }
  settings.erase("objective");
  return settings;
}

void read_limits(const Options& options, RunSettings& settings) {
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

void read_reports(const Options& options, RunSettings& settings) {
  if (options.given("report_to")) {
    settings.tensorboard_dir = options.given("logging_dir") ? std::filesystem::path(options.text("logging_dir"))
                                                            : settings.output_dir / "runs";
  }
  if (options.boolean("profile")) {
    settings.profiled_steps = options.integer("profile_steps");
  } else if (options.changed("profile_steps")) {
    options.refuse("profile_steps", "but profile is not set. Set it too.");
  }
}

}  // namespace

std::span<const Option> run_options() { return kOutput; }

Interval interval(const std::string& strategy, double steps) {
  if (strategy == "no") return {};
  return {strategy == "epoch" ? Interval::Unit::kEpoch : Interval::Unit::kSteps, steps};
}

RunSettings run_settings(const Options& options) {
  RunSettings settings{.output_dir = options.required("output_dir"),
                       .overwrite_output_dir = options.boolean("overwrite_output_dir"),
                       .resume_from_checkpoint = resume_setting(options),
                       .save_dtype = dtype_unless_auto(options, "save_dtype"),
                       .logging = interval("steps", options.number("logging_steps")),
                       .saving = interval(options.text("save_strategy"), options.number("save_steps"))};
  if (options.given("save_total_limit") && options.integer("save_total_limit") > 0)
    settings.save_total_limit = options.integer("save_total_limit");
  if (options.given("save_minutes")) settings.save_minutes = options.number("save_minutes");
  if (const std::string wish = options.text("save_in_background"); wish != "auto")
    settings.save_in_background = wish == "true";
  if (const std::string change = options.text("changed_resume"); change != "auto")
    settings.changed_resume = change == "allow" ? ChangedResume::kAllow : ChangedResume::kRefuse;
  settings.loss_settings = loss_settings(options);
  settings.saves_final_model = options.boolean("save_final_model");
  read_limits(options, settings);
  read_reports(options, settings);
  return settings;
}

}  // namespace preftune
