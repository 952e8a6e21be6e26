#include "app/optimizer_settings.h"

#include <map>

namespace preftune::app {
namespace {

double last_learning_rate(const cli::Options& options) {
  const std::string schedule = options.text("lr_scheduler_type");
  const bool as_share = options.given("min_lr_rate");
  const char* key = as_share ? "min_lr_rate" : "min_lr";
  if (!options.given(key)) {
    if (schedule == "cosine_with_min_lr")
      options.refuse("lr_scheduler_type", "which needs min_lr or min_lr_rate. Set one.");
    return 0;
  }
  if (as_share && options.given("min_lr")) options.refuse("min_lr", "and min_lr_rate is set too. Keep one of the two.");
  if (schedule.starts_with("constant"))
    options.refuse(key, "but a constant rate never falls. Remove it, or choose cosine or linear.");
  if (schedule == "inverse_sqrt") options.refuse(key, "but inverse_sqrt has no floor. Remove it.");
  const double rate = options.number(key) * (as_share ? options.number("learning_rate") : 1);
  if (rate > options.number("learning_rate")) options.refuse(key, "which is above learning_rate. Lower it.");
  return rate;
}

optim::Ramp ramp_named(const std::string& name) {
  return name == "linear" ? optim::Ramp::kLinear : name == "cosine" ? optim::Ramp::kCosine : optim::Ramp::kOneMinusSqrt;
}

}  // namespace

optim::OptimizerSettings optimizer_settings(const cli::Options& options) {
  optim::OptimizerSettings settings{.beta1 = options.number("adam_beta1"),
                                    .beta2 = options.number("adam_beta2"),
                                    .epsilon = options.number("adam_epsilon"),
                                    .weight_decay = options.number("weight_decay"),
                                    .max_grad_norm = options.number("max_grad_norm"),
                                    .eight_bits = options.text("optim").ends_with("8bit"),
                                    .memory = options.boolean("offload_optimizer") ? Memory::kPinned : Memory::kDevice};
  if (options.text("optim") == "muon") {
    if (options.boolean("offload_optimizer"))
      options.refuse("offload_optimizer", "but Muon keeps its state on the device. Remove it, or choose AdamW.");
    settings.muon_momentum = options.number("muon_momentum");
  } else if (options.changed("muon_momentum")) {
    options.refuse("muon_momentum", "but optim is not muon. Set that too.");
  }
  return settings;
}

job::ScheduleSettings schedule_settings(const cli::Options& options) {
  using enum optim::ScheduleKind;
  static const std::map<std::string, optim::ScheduleKind> kinds{{"linear", kLinear},
                                                                {"cosine", kCosine},
                                                                {"cosine_with_min_lr", kCosine},
                                                                {"inverse_sqrt", kInverseSqrt},
                                                                {"constant", kConstant},
                                                                {"constant_with_warmup", kConstantWithWarmup},
                                                                {"warmup_stable_decay", kWsd}};
  job::ScheduleSettings settings{
      .kind = kinds.at(options.text("lr_scheduler_type")),
      .learning_rate = options.number("learning_rate"),
      .last_learning_rate = last_learning_rate(options),
      .warmup_steps = options.number(options.number("warmup_steps") > 0 ? "warmup_steps" : "warmup_ratio"),
      .warmup = ramp_named(options.text("warmup_type")),
      .decay = ramp_named(options.text("decay_type"))};
  if (settings.kind != kWsd) {
    for (const char* key : {"num_decay_steps", "num_stable_steps", "warmup_type", "decay_type"}) {
      if (options.changed(key)) options.refuse(key, "but lr_scheduler_type is not warmup_stable_decay. Set that too.");
    }
    return settings;
  }
  if (!options.given("num_decay_steps"))
    options.refuse("lr_scheduler_type", "which needs num_decay_steps. Set it to a count, or to a share such as 0.2.");
  settings.decay_steps = options.number("num_decay_steps");
  if (options.given("num_stable_steps")) settings.stable_steps = options.number("num_stable_steps");
  return settings;
}

}  // namespace preftune::app
