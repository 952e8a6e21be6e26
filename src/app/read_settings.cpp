#include "app/read_settings.h"

#include "cli/template_variables.h"

#include <map>

#include "app/online_settings.h"
#include "app/optimizer_settings.h"
#include "app/run_settings.h"
#include "app/teacher_settings.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/data_options.h"
#include "cli/faults.h"
#include "cli/objective_options.h"
#include "cli/source_options.h"

namespace preftune::app {
namespace {

load::LoraSettings lora_settings(const cli::Options& options) {
  load::LoraSettings settings{.enabled = options.boolean("use_peft"),
                              .model_dir = options.text("lora_model_dir"),
                              .asked = {.rank = options.integer("lora_r"),
                                        .alpha = options.number("lora_alpha"),
                                        .dropout = options.number("lora_dropout"),
                                        .rslora = options.boolean("use_rslora"),
                                        .target_modules = split_words(options.text("lora_target_modules")),
                                        .modules_to_save = split_words(options.text("lora_modules_to_save"))}};
  settings.asked.for_rewards = options.text("lora_task_type") == "seq_cls";
  const bool in_use = settings.enabled || !settings.model_dir.empty();
  for (const char* name :
       {"lora_r", "lora_alpha", "lora_dropout", "use_rslora", "lora_target_modules", "lora_modules_to_save"}) {
    if (in_use ? options.given(name) : options.changed(name)) settings.given.insert(name);
  }
  // A run's recipe.yaml spells out the default, which asks for nothing where dropout is off.
  if (options.boolean("disable_dropout") && !options.changed("lora_dropout")) settings.given.erase("lora_dropout");
  return settings;
}

job::Interval evaluation_interval(const cli::Options& options, const data::DatasetSettings& data) {
  std::string strategy = options.text("eval_strategy");
  if (!data.has_held_out()) {
    const char* no_file = "but there is no eval set. Set eval_dataset_name, dataset_test_split or eval_fraction.";
    if (strategy == "steps" || strategy == "epoch") options.refuse("eval_strategy", no_file);
    if (strategy == "auto" && options.given("eval_steps")) options.refuse("eval_steps", no_file);
    if (options.boolean("eval_on_start")) options.refuse("eval_on_start", no_file);
    strategy = "no";
  }
  if (strategy == "auto") strategy = options.given("eval_steps") ? "steps" : "epoch";
  return interval(strategy, options.number(options.given("eval_steps") ? "eval_steps" : "logging_steps"));
}

job::BestModelSettings best_model_settings(const cli::Options& options, const job::TrainSettings& train) {
  std::string metric = options.text("metric_for_best_model");
  if (metric.empty()) metric = train.job.online && !train.job.teacher ? "reward" : "loss";
  const std::string direction = options.text("greater_is_better");
  job::BestModelSettings settings{
      .metric = metric.starts_with("eval_") ? metric : "eval_" + metric,
      .greater_is_better = direction == "auto" ? !metric.ends_with("loss") : direction == "true",
      .load_at_end = options.boolean("load_best_model_at_end"),
      .threshold = options.number("early_stopping_threshold")};
  if (options.given("early_stopping_patience")) settings.patience = options.integer("early_stopping_patience");
  if (settings.in_use() && train.evaluation.unit == job::Interval::Unit::kNever) {
    options.refuse(settings.load_at_end ? "load_best_model_at_end" : "early_stopping_patience",
                   "but nothing is evaluated during the run. Give it an eval set and an eval_strategy.");
  }
  if (settings.load_at_end && train.run.saving.unit == job::Interval::Unit::kNever) {
    options.refuse("load_best_model_at_end",
                   "but save_strategy is no, and the best model waits in a checkpoint. Change one.");
  }
  if (!settings.patience && settings.threshold > 0)
    options.refuse("early_stopping_threshold", "but early_stopping_patience is not set. Set it too.");
  return settings;
}

runtime::LayoutSettings layout_settings(const cli::Options& options) {
  const auto small = [&](const char* name) {
    const std::optional<int64_t> value = options.integer_unless_auto(name);
    return value ? std::optional(static_cast<int>(*value)) : std::nullopt;
  };
  const std::string recompute = options.text("recompute");
  const std::string offloading = options.text("activation_offloading");
  if (offloading == "true" && recompute != "auto" && recompute != "full") {
    options.refuse(
        "activation_offloading",
        fmt::format("which moves the inputs of recomputed layers, but recompute is {}. Set that to full.", recompute));
  }
  return {.tensor = small("tensor_parallel_size"),
          .context = small("context_parallel_size"),
          .zero_stage = small("zero_stage"),
          .zero_group = small("zero_group_size"),
          .recompute = recompute == "auto" ? std::nullopt : std::optional(runtime::recompute_named(recompute)),
          .micro_batch_tokens = options.integer_unless_auto("micro_batch_tokens"),
          .mlp_tile = options.integer_unless_auto("mlp_tile_tokens"),
          .offloads_activations = offloading == "auto" ? std::nullopt : std::optional(offloading == "true"),
          .logit_chunk = options.integer_unless_auto("logit_chunk_tokens"),
          .sequence_parallel = options.boolean("sequence_parallel")};
}

load::Heads heads_for(const cli::Options& options) {
  if (options.command() == cli::kScore || options.text("objective") == "reward") return load::Heads::kReward;
  return options.text("objective") == "ppo" && options.command() != cli::kEval ? load::Heads::kTokensAndValue
                                                                               : load::Heads::kTokens;
}

// Recipes for TRL often hold a key that another one overrides, so these get a note and not a refusal.
void note_overridden(const cli::Options& options, const job::TrainSettings& settings) {
  const auto note = [&](bool overridden, const char* name, const char* by) {
    if (overridden && options.changed(name))
      log_warning("{} has no effect, because {} is {}.", name, by, options.text(by));
  };
  note(settings.max_steps > 0, "num_train_epochs", "max_steps");
  note(settings.max_steps > 0, "total_episodes", "max_steps");
  note(settings.max_steps <= 0 && settings.total_episodes > 0, "num_train_epochs", "total_episodes");
  note(settings.global_batch_size.has_value(), "gradient_accumulation_steps", "global_batch_size");
  note(settings.schedule.kind == optim::ScheduleKind::kConstant, "warmup_steps", "lr_scheduler_type");
  note(settings.run.saving.unit != job::Interval::Unit::kSteps, "save_steps", "save_strategy");
  note(settings.evaluation.unit != job::Interval::Unit::kSteps, "eval_steps", "eval_strategy");
  for (const char* name : {"eval_dataset_name", "dataset_test_split"})
    note(!settings.evaluates(), name, "eval_strategy");
  note(settings.schedule.kind == optim::ScheduleKind::kConstant, "warmup_ratio", "lr_scheduler_type");
  note(options.number("warmup_steps") > 0, "warmup_ratio", "warmup_steps");
  for (const char* name : {"metric_for_best_model", "greater_is_better"})
    note(!settings.best.in_use(), name, "load_best_model_at_end");
  for (const char* name : {"eval_samples", "eval_max_new_tokens"}) {
    if (!settings.evaluates() && !settings.job.online && options.changed(name))
      log_warning("{} has no effect, because nothing is evaluated.", name);
  }
}

std::optional<DType> precision_setting(const cli::Options& options) {
  const std::optional<DType> precision = options.dtype_unless_auto("precision");
  const std::string name = options.text("bnb_4bit_compute_dtype");
  if (name.empty()) return precision;
  const DType dtype = name == "float32" ? DType::kFp32 : name == "bfloat16" ? DType::kBf16 : DType::kFp16;
  if (precision.value_or(dtype) != dtype) {
    options.refuse("bnb_4bit_compute_dtype",
                   fmt::format("but precision is {}. Keep one of the two.", name_of(*precision)));
  }
  return dtype;
}

bool packs_rows(const cli::Options& options) {
  if (options.boolean("packing") && options.text("max_length") == "none")
    options.refuse("packing",
                   "which fills a step with global_batch_size x max_length tokens. Give max_length a number.");
  return options.boolean("packing");
}

}  // namespace

runtime::RuntimeSettings runtime_settings(const cli::Options& options) {
  runtime::RuntimeSettings settings{
      .precision = precision_setting(options),
      .layout = layout_settings(options),
      .collective_timeout = options.number("collective_timeout"),
      .checks_gpu = options.boolean("check_gpu"),
      .uses_cudnn = options.boolean("use_cudnn"),
  };
  if (options.text("device_memory") != "auto") settings.device_memory = options.bytes("device_memory");
  if (options.given("intra_node_bandwidth"))
    settings.intra_node_bandwidth = 1e9 * options.number("intra_node_bandwidth");
  if (options.given("inter_node_bandwidth"))
    settings.inter_node_bandwidth = 1e9 * options.number("inter_node_bandwidth");
  if (const std::string device = options.text("device"); device != "auto") {
    settings.device = device == "cpu" ? runtime::DeviceKind::kCpu : runtime::DeviceKind::kCuda;
  }
  if (const std::string collectives = options.text("collectives"); collectives != "auto") {
    settings.collectives = collectives == "mpi" ? parallel::Collectives::kMpi : parallel::Collectives::kNccl;
  }
  return settings;
}

load::ModelSettings model_settings(const cli::Options& options) {
  if (options.boolean("bnb_4bit_use_double_quant") && !options.boolean("load_in_4bit")) {
    options.refuse("bnb_4bit_use_double_quant", options.boolean("load_in_8bit")
                                                    ? "but it is for load_in_4bit alone. Remove it."
                                                    : "but nothing is quantized. Set load_in_4bit too.");
  }
  if (options.boolean("load_in_8bit") && options.boolean("load_in_4bit"))
    options.refuse("load_in_8bit", "and so is load_in_4bit. Keep one of them.");
  WeightFormat format = options.boolean("load_in_8bit") ? WeightFormat::kInt8 : WeightFormat::kFloat;
  if (options.boolean("load_in_4bit"))
    format = options.boolean("bnb_4bit_use_double_quant") ? WeightFormat::kNf4Double : WeightFormat::kNf4;
  std::set<std::string> given_format_keys;
  for (const char* name : load::kFormatKeys) {
    if (options.given(name)) given_format_keys.insert(name);
  }
  return {.name_or_path = options.required("model_name_or_path"),
          .revision = options.text("model_revision"),
          .tokenizer_name_or_path = options.text("tokenizer_name_or_path"),
          .chat_template = options.text("chat_template"),
          .template_variables = cli::template_variables(options),
          .special_tokens = options.entry("special_tokens").names(),
          .may_be_checkpoint = (options.command() & (cli::kEval | cli::kGenerate | cli::kScore)) != 0,
          .random_init = options.boolean("random_init"),
          .seed = static_cast<uint64_t>(options.integer("seed")),
          .lora = lora_settings(options),
          .format = format,
          .given_format_keys = given_format_keys,
          .training = (options.command() & (cli::kTrain | cli::kData | cli::kPlan)) != 0,
          .dropout = !options.boolean("disable_dropout"),
          .dropout_was_asked = options.changed("disable_dropout") && !options.boolean("disable_dropout"),
          .residual_dropout = options.number("residual_dropout"),
          .heads = heads_for(options)};
}

job::JobSettings job_settings(const cli::Options& options) {
  // `eval` packs the reference as it does the policy, so that equal models give equal scores.
  const bool only_evaluates = options.command() == cli::kEval;
  job::JobSettings settings{
      .reference_name_or_path = options.text("ref_model_name_or_path"),
      .router_aux_loss_coef =
          options.given("router_aux_loss_coef") ? std::optional(options.number("router_aux_loss_coef")) : std::nullopt,
      .rows_per_micro_batch =
          options.integer(only_evaluates ? "per_device_eval_batch_size" : "per_device_train_batch_size"),
      .eval_rows_per_micro_batch = options.integer("per_device_eval_batch_size")};
  cli::Faults faults;
  faults.attempt([&] { options.refuse_those_of_other_objectives(); });
  faults.attempt([&] { settings.runtime = runtime_settings(options); });
  faults.attempt([&] { settings.model = model_settings(options); });
  faults.attempt([&] { settings.objective = cli::objective_settings(options); });
  faults.attempt([&] { settings.teacher = teacher_settings(options); });
  faults.attempt([&] { settings.data = cli::dataset_settings(options); });
  faults.attempt([&] { settings.packing = packs_rows(options) && !only_evaluates; });
  faults.raise();
  if (settings.data.shape == data::RowShape::kPrompt)
    settings.online = online_settings(options, settings.runtime.layout);
  return settings;
}

job::JobSettings score_settings(const cli::Options& options) {
  const int64_t rows = options.integer("per_device_eval_batch_size");
  return {.runtime = runtime_settings(options),
          .model = model_settings(options),
          .objective = {.name = "reward"},
          .data = cli::dataset_settings(options, data::RowShape::kRanking),
          .rows_per_micro_batch = rows,
          .eval_rows_per_micro_batch = rows};
}

job::TrainSettings train_settings(const cli::Options& options) {
  job::TrainSettings settings{
      .global_batch_size = options.integer_unless_auto("global_batch_size"),
      .gradient_accumulation_steps = options.integer("gradient_accumulation_steps"),
      .ranks_per_replica = options.integer("ranks_per_replica"),
      .split_batches = options.boolean("split_batches"),
      .gives_kl_correction = options.given("use_bias_correction_kl"),
      .shuffle = options.boolean("shuffle"),
      .num_train_epochs = options.number("num_train_epochs"),
      .max_steps = options.integer("max_steps"),
      .total_episodes = options.given("total_episodes") ? options.integer("total_episodes") : 0,
      .eval_on_start = options.boolean("eval_on_start"),
      .eval_samples = options.integer("eval_samples"),
      .eval_max_new_tokens = options.integer("eval_max_new_tokens"),
  };
  cli::Faults faults;
  faults.attempt([&] {
    settings.job = job_settings(options);
    if (options.command() == cli::kTrain) cli::require_training_sources(options);
    settings.evaluation = evaluation_interval(options, settings.job.data);
  });
  faults.attempt([&] { settings.run = run_settings(options); });
  if (faults.empty()) faults.attempt([&] { settings.best = best_model_settings(options, settings); });
  faults.attempt([&] { settings.optimizer = optimizer_settings(options); });
  faults.attempt([&] { settings.schedule = schedule_settings(options); });
  faults.raise();
  note_overridden(options, settings);
  return settings;
}

}  // namespace preftune::app
