#include "app/read_settings.h"

#include <map>

#include "base/error.h"
#include "base/log.h"

namespace preftune {
namespace {

LoraSettings lora_settings(const Options& options) {
  LoraSettings settings{.enabled = options.boolean("use_peft"),
                        .model_dir = options.text("lora_model_dir"),
                        .asked = {.rank = options.integer("lora_r"),
                                  .alpha = options.number("lora_alpha"),
                                  .dropout = options.number("lora_dropout"),
                                  .rslora = options.boolean("use_rslora"),
                                  .target_modules = split_words(options.text("lora_target_modules")),
                                  .modules_to_save = split_words(options.text("lora_modules_to_save"))}};
  const bool in_use = settings.enabled || !settings.model_dir.empty();
  for (const char* name :
       {"lora_r", "lora_alpha", "lora_dropout", "use_rslora", "lora_target_modules", "lora_modules_to_save"}) {
    if (in_use ? options.given(name) : options.changed(name)) settings.given.insert(name);
  }
  return settings;
}

Interval interval(const std::string& strategy, double steps) {
  if (strategy == "no") return {};
  return {strategy == "epoch" ? Interval::Unit::kEpoch : Interval::Unit::kSteps, steps};
}

Interval evaluation_interval(const Options& options) {
  std::string strategy = options.text("eval_strategy");
  if (options.text("eval_dataset_name").empty()) {
    const char* no_file = "but there are no held-out rows. Name their file with eval_dataset_name.";
    if (strategy == "steps" || strategy == "epoch") options.refuse("eval_strategy", no_file);
    if (strategy == "auto" && options.given("eval_steps")) options.refuse("eval_steps", no_file);
    if (options.boolean("eval_on_start")) options.refuse("eval_on_start", no_file);
    strategy = "no";
  }
  if (strategy == "auto") strategy = options.given("eval_steps") ? "steps" : "epoch";
  return interval(strategy, options.number(options.given("eval_steps") ? "eval_steps" : "logging_steps"));
}

// Recipes for TRL often hold a key that another one overrides, so these get a note and not a refusal.
void note_overridden(const Options& options, const TrainSettings& settings) {
  const auto note = [&](bool overridden, const char* name, const char* by) {
    if (overridden && options.changed(name))
      log_warning("{} has no effect, because {} is {}.", name, by, options.text(by));
  };
  note(settings.max_steps > 0, "num_train_epochs", "max_steps");
  note(settings.global_batch_size.has_value(), "gradient_accumulation_steps", "global_batch_size");
  note(settings.schedule == ScheduleKind::kConstant, "warmup_steps", "lr_scheduler_type");
  note(settings.saving.unit != Interval::Unit::kSteps, "save_steps", "save_strategy");
  note(settings.evaluation.unit != Interval::Unit::kSteps, "eval_steps", "eval_strategy");
  note(settings.evaluation.unit == Interval::Unit::kNever && !settings.eval_on_start, "eval_dataset_name",
       "eval_strategy");
}

std::optional<DType> precision_setting(const Options& options) {
  const std::optional<DType> precision = dtype_unless_auto(options, "precision");
  const std::string name = options.text("bnb_4bit_compute_dtype");
  if (name.empty()) return precision;
  const DType dtype = name == "float32" ? DType::kFp32 : name == "bfloat16" ? DType::kBf16 : DType::kFp16;
  if (precision.value_or(dtype) != dtype) {
    options.refuse("bnb_4bit_compute_dtype",
                   fmt::format("but precision is {}. Keep one of the two.", name_of(*precision)));
  }
  return dtype;
}

// transformers' `true` means the last checkpoint.
std::string resume_setting(const Options& options) {
  const std::string value = options.text("resume_from_checkpoint");
  if (value == "true" || value == "True") return "auto";
  return value == "false" || value == "False" ? "" : value;
}

}  // namespace

std::optional<DType> dtype_unless_auto(const Options& options, std::string_view name) {
  const std::string value = options.text(name);
  return value == "auto" ? std::nullopt : std::optional(dtype_named(value));
}

RuntimeSettings runtime_settings(const Options& options) {
  RuntimeSettings settings{
      .precision = precision_setting(options),
      .tensor_parallel_size = static_cast<int>(options.integer_unless_auto("tensor_parallel_size").value_or(1)),
      .collective_timeout = options.number("collective_timeout"),
  };
  if (const std::string device = options.text("device"); device != "auto") {
    settings.device = device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
  }
  if (const std::string collectives = options.text("collectives"); collectives != "auto") {
    settings.collectives = collectives == "mpi" ? Collectives::kMpi : Collectives::kNccl;
  }
  return settings;
}

ModelSettings model_settings(const Options& options) {
  if (options.boolean("bnb_4bit_use_double_quant") && !options.boolean("load_in_4bit")) {
    options.refuse("bnb_4bit_use_double_quant", "but nothing is quantised. Set load_in_4bit too.");
  }
  return {.name_or_path = options.required("model_name_or_path"),
          .revision = options.text("model_revision"),
          .tokenizer_name_or_path = options.text("tokenizer_name_or_path"),
          .chat_template = options.text("chat_template"),
          .random_init = options.boolean("random_init"),
          .seed = static_cast<uint64_t>(options.integer("seed")),
          .lora = lora_settings(options),
          .load_in_4bit = options.boolean("load_in_4bit"),
          .double_quantised = options.boolean("bnb_4bit_use_double_quant"),
          .training = options.command() == kTrain || options.command() == kData,
          .dropout = !options.boolean("disable_dropout")};
}

JobSettings job_settings(const Options& options) {
  options.refuse_those_of_other_objectives();
  return {.runtime = runtime_settings(options),
          .model = model_settings(options),
          .reference_name_or_path = options.text("ref_model_name_or_path"),
          .objective = objective_settings(options),
          .router_aux_loss_coef = options.given("router_aux_loss_coef")
                                      ? std::optional(options.number("router_aux_loss_coef"))
                                      : std::nullopt,
          .data = dataset_settings(options),

          .rows_per_micro_batch = options.integer("per_device_train_batch_size"),
          .eval_rows_per_micro_batch = options.integer("per_device_eval_batch_size"),
          .micro_batch_tokens = options.integer_unless_auto("micro_batch_tokens")};
}

TrainSettings train_settings(const Options& options) {
  static const std::map<std::string, ScheduleKind> schedules{
      {"linear", ScheduleKind::kLinear},
      {"cosine", ScheduleKind::kCosine},
      {"constant", ScheduleKind::kConstant},
      {"constant_with_warmup", ScheduleKind::kConstantWithWarmup}};
  TrainSettings settings{
      .job = job_settings(options),
      .output_dir = options.required("output_dir"),
      .overwrite_output_dir = options.boolean("overwrite_output_dir"),
      .resume_from_checkpoint = resume_setting(options),
      .save_dtype = dtype_unless_auto(options, "save_dtype"),
      .global_batch_size = options.integer_unless_auto("global_batch_size"),
      .gradient_accumulation_steps = options.integer("gradient_accumulation_steps"),
      .shuffle = options.boolean("shuffle"),
      .num_train_epochs = options.number("num_train_epochs"),
      .max_steps = options.integer("max_steps"),
      .adamw = {.beta1 = options.number("adam_beta1"),
                .beta2 = options.number("adam_beta2"),
                .epsilon = options.number("adam_epsilon"),
                .weight_decay = options.number("weight_decay"),
                .max_grad_norm = options.number("max_grad_norm")},
      .schedule = schedules.at(options.text("lr_scheduler_type")),
      .learning_rate = options.number("learning_rate"),
      .warmup_steps = options.number("warmup_steps"),
      .logging = interval("steps", options.number("logging_steps")),
      .saving = interval(options.text("save_strategy"), options.number("save_steps")),
      .evaluation = evaluation_interval(options),
      .eval_on_start = options.boolean("eval_on_start"),
  };
  options.required("dataset_name");
  if (settings.job.runtime.precision == DType::kFp16) {
    options.refuse(options.given("bnb_4bit_compute_dtype") ? "bnb_4bit_compute_dtype" : "precision",
                   "in which gradients underflow, as there is no loss scaling. Use bf16 or fp32.");
  }
  note_overridden(options, settings);
  return settings;
}

}  // namespace preftune
