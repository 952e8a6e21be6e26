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

namespace preftune::app {
namespace {

// A tuned model comes with neither its reference nor its value head, so there is no KL and no loss.
objectives::Metrics evaluate_samples(const parallel::World& world, train::Rollouts& rollouts, data::Dataset& prompts) {
  std::vector<data::Row> sampled;
  try {
    sampled = rollouts.of_held_out(prompts).rows;
    rollouts.rewards().finish();
  } catch (const rl::RewardError& failure) {
    world.run_and_agree([&] { throw InputError("{}", failure.what()); });
  }
  return train::as_evaluation(objectives::rollout_metrics(data::batch_of(sampled)));
}

// An adapter's base is its reference, unless its run had another one, or began with an adapter that it trained further.
void check_has_reference(const load::ModelSource& source, const std::string& objective) {
  const hf::RunIdentity& origin = source.adapter_origin;
  if (source.loaded_adapter && origin.text(hf::kReferenceModel).empty() &&
      origin.text(std::string(hf::kReferenceModel) + hf::kSampleOf).empty() &&
      origin.text(std::string(hf::kBaseModel) + hf::kAdapterOf).empty()) {
    return;
  }
  throw InputError(
      "{} compares a model with its reference, and none is named. Set ref_model_name_or_path to the reference that "
      "training used, which by default is the model that it started from.",
      objective);
}

class WithoutAdapter final : public TensorSource {
 public:
  explicit WithoutAdapter(load::StartingWeights& weights) : weights_(weights) {}
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override {
    weights_.read_without_adapter(tensor, box, to);
  }

 private:
  load::StartingWeights& weights_;
};

void reload(const parallel::World& world, load::LoadedModel& model, TensorSource& weights) {
  world.run_and_agree([&] { model.parameters.load_frozen(weights); });
  model.parameters.all_gather_params();
}

}  // namespace

void run_eval(const parallel::World& world, const Options& options) {
  train::JobSettings settings;
  world.run_and_agree([&] {
    settings = job_settings(options);
    if (settings.data.held_out.empty() && settings.data.training.empty()) options.required("dataset_name");
    if (options.given("resume_from_checkpoint")) {
      log_warning("resume_from_checkpoint is for training; this evaluates {}.", settings.model.name_or_path);
    }
  });
  // The reference is packed as the policy is, so that equal models give equal scores.
  settings.rows_per_micro_batch = settings.eval_rows_per_micro_batch;
  const std::unique_ptr<objectives::Objective> objective = objectives::make_objective(settings.objective);
  runtime::Hardware hardware(world, settings.runtime);
  const load::ModelSource source = load::open_model(world, settings.model);
  const std::optional<load::ModelSource> reference = train::open_reference(world, settings, source);
  if (!settings.online && objective->needs_reference() && !reference)
    world.run_and_agree([&] { check_has_reference(source, settings.objective.name); });
  const std::optional<load::ModelSource> reward_model = train::open_reward_model(world, settings);
  data::StoredRows rows = train::load_dataset(
      world, source, settings.data, settings.data.has_held_out() ? data::Part::kHeldOut : data::Part::kTraining);
  if (train::previews_mismatched_rows(*objective, settings.data))
    train::add_mismatched_rows(world, rows, settings.data, rows.size());

  train::Trial plan;
  world.run_and_agree([&] {
    plan = train::plan_to_run({{settings},
                               hardware.device().compute_type(),
                               load::Blueprint(source),
                               train::blueprint_of(reference),
                               train::Workload::of(rows, nullptr, rows.size()).with_samples(settings, source),
                               train::blueprint_of(reward_model)},
                              hardware.machine());
  });
  const runtime::Runtime runtime(std::move(hardware), plan.layout);
  train::prepare_device(runtime, plan);
  load::LoadedModel model(runtime, source);
  model.decoder.reserve_positions(plan.positions);
  runtime.announce();

  objectives::Metrics metrics;
  if (settings.online) {
    data::Dataset dataset = rows.take_all();
    train::Rollouts rollouts(runtime, settings, source, model, reward_model, dataset.rows.front(),
                             rows.summary().longest_row);
    metrics = evaluate_samples(world, rollouts, dataset);
  } else {
    if (objective->needs_reference()) {
      WithoutAdapter base(*source.weights);
      if (!reference) reload(world, model, base);
      train::score_reference(runtime, settings, reference, model, train::unscored(train::in_batches(rows, rows.size())),
                             nullptr);
      if (!reference) reload(world, model, *source.weights);
    }
    data::Dataset dataset = rows.take_all();
    metrics = train::BatchRunner(runtime.place(), settings, model).evaluate(*objective, data::batch_of(dataset.rows));
  }
  if (world.is_first()) print_result(train::metrics_json(metrics));
  world.run_and_agree([&] {
    if (!metrics.contains("eval_loss") || std::isfinite(metrics.at("eval_loss"))) return;
    throw Error("the loss of {} is not finite. Its training has diverged, or it needs a wider precision.", source.name);
  });
}

}  // namespace preftune::app
