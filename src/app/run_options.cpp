#include "app/run_options.h"

#include <algorithm>
#include <array>

#include "app/read_settings.h"
#include "base/secrets.h"

namespace preftune::app {
namespace {

using enum ValueKind;

// clang-format off
constexpr auto kOutput = std::to_array<Option>({
    {"output_dir", kText, "trainer_output", kRecipe, "Where the model, the checkpoints and the metrics go."},
    {"overwrite_output_dir", kBoolean, "false", kRecipe | kMerge,
     "Replace an earlier run or model of preftune's, once the new one has saved. Other files are never removed."},
    {"resume_from_checkpoint", kText, "", kRecipe,
     "A checkpoint, or auto: the newest whole one in output_dir, else a fresh start."},
    {"changed_resume", kWord, "auto", kRecipe,
     "auto: a resume with other rows, models or loss settings is refused. allow: it goes on, and recipe.yaml says what "
     "has changed.", "auto allow"},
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
     "The type of the written model. auto: the input model's, unless that would lose the update; then, and for an "
     "adapter, fp32.",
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

// A run's identity has the rows, the models and the adapter themselves, and the batch size and the length as resolved.
// So their options are left out of it, as are those that only say where and how fast the run is computed. Any other
// option counts, so that a new one cannot be forgotten.
constexpr std::string_view kIndirectGroups[] = {"Data",     "Rows",   "LoRA and QLoRA", "Batches",
                                                "Hardware", "Layout", "Output"};
constexpr std::string_view kDecisiveInThem = "shuffle loss_watchdog_threshold loss_watchdog_patience";
constexpr std::string_view kIndirect =
    "model_name_or_path model_revision tokenizer_name_or_path chat_template chat_template_kwargs special_tokens "
    "ref_model_name_or_path "
    "reward_model_path reward_model_chat_template reward_model_load_in_4bit reward_workers reward_timeout "
    "ds3_gather_for_generation max_concurrent_samples offload_optimizer";
// These may change on a resume. So may reward_command, so that a program which has failed can be mended.
constexpr std::string_view kAdjustableGroups[] = {"Optimiser", "Evaluation", "Output"};

void read_decisive(const Options& options, train::RunSettings& settings) {
  for (const OptionGroup& group : option_groups()) {
    const bool is_indirect = std::ranges::count(kIndirectGroups, group.title) > 0;
    for (const Option& option : group.options) {
      if ((option.commands & kTrain) == 0 || !options.applies(option)) continue;
      if (is_indirect ? !is_listed(kDecisiveInThem, option.name) : is_listed(kIndirect, option.name)) continue;
      const std::string name(option.name);
      const bool is_command = name == "reward_command";
      settings.decisive[name] =
          is_command ? without_secrets(options.text(name)) : train::canonical_setting(options.text(name));
      if (is_command || std::ranges::count(kAdjustableGroups, group.title) > 0) settings.adjustable.insert(name);
    }
  }
}

void read_limits(const Options& options, train::RunSettings& settings) {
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

void read_reports(const Options& options, train::RunSettings& settings) {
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

train::Interval interval(const std::string& strategy, double steps) {
  if (strategy == "no") return {};
  return {strategy == "epoch" ? train::Interval::Unit::kEpoch : train::Interval::Unit::kSteps, steps};
}

train::RunSettings run_settings(const Options& options) {
  train::RunSettings settings{.output_dir = options.required("output_dir"),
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
  settings.allows_changed_resume = options.text("changed_resume") == "allow";
  read_decisive(options, settings);
  settings.saves_final_model = options.boolean("save_final_model");
  read_limits(options, settings);
  read_reports(options, settings);
  return settings;
}

}  // namespace preftune::app
