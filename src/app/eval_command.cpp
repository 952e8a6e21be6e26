#include <cmath>

#include "app/commands.h"
#include "app/read_settings.h"
#include "base/log.h"
#include "base/output.h"
#include "objectives/rollout.h"
#include "train/metrics_log.h"
#include "train/online/rollouts.h"
#include "train/prepare_device.h"
#include "train/reference.h"
#include "train/rows/job_rows.h"
#include "train/rows/load_dataset.h"
#include "train/steps.h"

namespace preftune {
namespace {

// A tuned model comes with neither its reference nor its value head, so there is no KL and no loss.
Metrics evaluate_samples(const World& world, Rollouts& rollouts, Dataset& prompts) {
  std::vector<Row> sampled;
  try {
    sampled = rollouts.of_held_out(prompts).rows;
    rollouts.rewards().finish();
  } catch (const RewardError& failure) {
    world.together([&] { throw InputError("{}", failure.what()); });
  }
  return as_evaluation(rollout_metrics(batch_of(sampled)));
}

// An adapter's base is its reference, unless its run had another one, or began with an adapter that it trained further.
void check_has_reference(const ModelSource& source, const std::string& objective) {
  const RunIdentity& origin = source.adapter_origin;
  if (source.loaded_adapter && origin.text(kReferenceModel).empty() &&
      origin.text(std::string(kReferenceModel) + kSampleOf).empty() &&
      origin.text(std::string(kBaseModel) + kAdapterOf).empty()) {
    return;
  }
  throw InputError(
      "{} compares a model with its reference, and none is named. Set ref_model_name_or_path to the reference that "
      "training used, which by default is the model that it started from.",
      objective);
}

class WithoutAdapter final : public TensorSource {
 public:
  explicit WithoutAdapter(StartingWeights& weights) : weights_(weights) {}
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override {
    weights_.read_without_adapter(tensor, box, to);
  }

 private:
  StartingWeights& weights_;
};

void reload(const World& world, LoadedModel& model, TensorSource& weights) {
  world.together([&] { model.parameters.load_frozen(weights); });
  model.parameters.share_values();
}

}  // namespace

void run_eval(const World& world, const Options& options) {
  JobSettings settings;
  world.together([&] {
    settings = job_settings(options);
    if (settings.data.held_out.empty() && settings.data.training.empty()) options.required("dataset_name");
    if (options.given("resume_from_checkpoint")) {
      log_warning("resume_from_checkpoint is for training; this evaluates {}.", settings.model.name_or_path);
    }
  });
  // The reference is packed as the policy is, so that equal models give equal scores.
  settings.rows_per_micro_batch = settings.eval_rows_per_micro_batch;
  const std::unique_ptr<Objective> objective = make_objective(settings.objective);
  Hardware hardware(world, settings.runtime);
  const ModelSource source = open_model(world, settings.model);
  const std::optional<ModelSource> reference = open_reference(world, settings, source);
  if (!settings.online && objective->needs_reference() && !reference)
    world.together([&] { check_has_reference(source, settings.objective.name); });
  const std::optional<ModelSource> reward_model = open_reward_model(world, settings);
  StoredRows rows =
      load_dataset(world, source, settings.data, settings.data.has_held_out() ? Part::kHeldOut : Part::kTraining);
  if (previews_mismatched_rows(*objective, settings.data)) add_mismatched_rows(world, rows, settings.data, rows.size());

  Trial plan;
  world.together([&] {
    plan = plan_to_run({{settings},
                        hardware.device().compute_type(),
                        Blueprint(source),
                        blueprint_of(reference),
                        Workload::of(rows, nullptr, rows.size()).with_samples(settings, source),
                        blueprint_of(reward_model)},
                       hardware.machine());
  });
  const Runtime runtime(std::move(hardware), plan.layout);
  prepare_device(runtime, plan);
  LoadedModel model(runtime, source);
  model.decoder.reserve_positions(plan.positions);
  runtime.announce();

  Metrics metrics;
  if (settings.online) {
    Dataset dataset = rows.take_all();
    Rollouts rollouts(runtime, settings, source, model, reward_model, dataset.rows.front(), rows.summary().longest_row);
    metrics = evaluate_samples(world, rollouts, dataset);
  } else {
    if (objective->needs_reference()) {
      WithoutAdapter base(*source.weights);
      if (!reference) reload(world, model, base);
      score_reference(runtime, settings, reference, model, unscored(in_batches(rows, rows.size())), nullptr);
      if (!reference) reload(world, model, *source.weights);
    }
    Dataset dataset = rows.take_all();
    metrics = BatchRunner(runtime.place(), settings, model).evaluate(*objective, batch_of(dataset.rows));
  }
  if (world.is_first()) print_result(metrics_json(metrics));
  world.together([&] {
    if (!metrics.contains("eval_loss") || std::isfinite(metrics.at("eval_loss"))) return;
    throw Error("the loss of {} is not finite. Its training has diverged, or it needs a wider precision.", source.name);
  });
}

}  // namespace preftune
