#include "app/commands.h"
#include "app/read_settings.h"
#include "base/log.h"
#include "base/output.h"
#include "train/load_dataset.h"
#include "train/metrics_log.h"
#include "train/reference.h"

namespace preftune {

void run_eval(const World& world, const Options& options) {
  JobSettings settings;
  world.together([&] {
    settings = job_settings(options);
    if (!settings.data.has_held_out()) options.required("dataset_name");
    if (options.given("resume_from_checkpoint")) {
      log_warning("resume_from_checkpoint is for training; this evaluates {}.", settings.model.name_or_path);
    }
  });
  // The reference is packed as the policy is, so that equal models give equal scores.
  settings.rows_per_micro_batch = settings.eval_rows_per_micro_batch;
  const Runtime runtime(world, settings.runtime);
  const ModelSource source = open_model(world, settings.model);
  const std::optional<ModelSource> reference = open_reference(world, settings, source);
  Dataset dataset =
      load_dataset(world, source, settings.data, settings.data.has_held_out() ? Part::kHeldOut : Part::kTraining);
  LoadedModel model(runtime, source);
  runtime.announce();

  const std::unique_ptr<Objective> objective = make_objective(settings.objective);
  const Batch rows = all_rows(dataset);
  if (objective->needs_reference()) {
    if (!reference) {
      log_warning("the model is its own reference, so all rewards are 0. Name another with ref_model_name_or_path.");
    }
    score_reference(runtime, settings, reference, model, {rows}, nullptr);
  }
  const Metrics metrics = BatchRunner(runtime, settings, source.config).evaluate(model.decoder, *objective, rows);
  if (world.is_first()) print_result(metrics_json(metrics));
}

}  // namespace preftune
