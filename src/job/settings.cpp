#include "job/settings.h"

#include <algorithm>
#include <limits>

#include "base/log.h"
#include "spec/model_spec.h"

namespace preftune::job {

int64_t UpdateSettings::updates_in_epoch(int64_t rows) const {
  return mini_batch_size ? ceil_div(rows, *mini_batch_size) : std::min(rows, mini_batches);
}

Range UpdateSettings::mini_batch(int64_t rows, int64_t index) const {
  if (!mini_batch_size) return split(rows, updates_in_epoch(rows), index);
  return {index * *mini_batch_size, std::min(rows, (index + 1) * *mini_batch_size)};
}

MicroBatchSettings JobSettings::micro_batches(const spec::ModelSpec& config) const {
  const auto rows_in = [&](int64_t samples) { return std::max<int64_t>(1, samples / samples_per_row()); };
  return {packing ? std::numeric_limits<int64_t>::max() : rows_in(rows_per_micro_batch),
          rows_in(eval_rows_per_micro_batch), router_loss_coefficient(config)};
}

double JobSettings::router_loss_coefficient(const spec::ModelSpec& config) const {
  if (!config.has_experts()) return 0;
  using enum objectives::RouterLoss;
  const objectives::RouterLoss when = objectives::objective_kind(objective.name).router_loss;
  const bool is_added = when == kAlways || (when == kIfModelOutputsLogits && config.output_router_logits);
  return router_aux_loss_coef.value_or(is_added ? config.router_aux_loss_coef : 0);
}

int64_t TrainSettings::step_limit(int64_t batch_size) const {
  return max_steps > 0 ? max_steps : ceil_div(total_episodes, batch_size);
}

int64_t TrainSettings::batch_size_on(int ranks) const {
  const int64_t replicas = split_batches ? 1 : ceil_div(ranks, ranks_per_replica);
  // PPO's mini-batches divide the batch, whereas steps_per_generation samples a batch for each update.
  const bool grouped = job.samples_per_row() > 1;
  const int64_t updates = grouped ? job.online->updates.mini_batches : 1;
  const int64_t asked =
      global_batch_size.value_or(job.rows_per_micro_batch * gradient_accumulation_steps * replicas * updates);
  if (!job.online) return asked;
  const OnlineSettings& online = *job.online;
  const int64_t samples = round_up(asked, online.group);
  if (samples != asked)
    log_info("batch      rounded up from {} to {} samples, a multiple of num_generations", asked, samples);
  if (const int64_t least = online.updates.mini_batch_size.value_or(online.updates.mini_batches); least > samples) {
    throw InputError("{} is {}, which is more than a step's samples. Lower it to {}, or raise global_batch_size.",
                     grouped                          ? "steps_per_generation / gradient_accumulation_steps"
                     : online.updates.mini_batch_size ? "mini_batch_size"
                                                      : "num_mini_batches",
                     least, samples);
  }
  return samples;
}

}  // namespace preftune::job
