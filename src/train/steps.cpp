#include "train/steps.h"

#include <algorithm>

#include "train/online/rollouts.h"
#include "train/sample_answers.h"

namespace preftune {

Steps::Outcome<StepTotals> OfflineSteps::take(const Batch& rows, int64_t step, double rate) {
  StepTotals totals{.sums = learner_.update(objective_, rows, dropout_of_step(settings_.job, step), rate),
                    .steps = 1,
                    .rows = std::ssize(rows)};
  for (const Row* row : rows) {
    totals.tokens += row->tokens();
    totals.flops += flops_.training(*row, objective_.reading());
  }
  for (const Row* row : objective_.previewed(rows)) totals.flops += flops_.forward(*row, {});
  return {totals};
}

Steps::Outcome<Metrics> OfflineSteps::evaluate(Dataset& rows, int64_t step) {
  Metrics metrics = learner_.runner.evaluate(objective_, batch_of(rows.rows));
  const Timers::Phase phase = place_.device.phase("sampling");
  return {std::move(metrics), sample_answers(place_, settings_, source_, learner_.model, rows, step)};
}

RandomStream dropout_of_step(const JobSettings& settings, int64_t step) {
  return RandomStream(settings.model.seed).fork("dropout").fork(step);
}

Metrics evaluation_keys(const JobSettings& settings, const ModelConfig& model, const Dataset& held_out) {
  // Which keys there are depends on the kinds of rows, and not on their scores, which are still unknown.
  std::vector<Row> kinds;
  for (const Row& row : held_out.rows) {
    if (std::ranges::count(kinds, row.desirable, &Row::desirable) == 0) kinds.push_back(row);
  }
  Batch rows;
  for (Row& row : kinds) {
    row.reference = row.preview = std::vector<float>(row.answers.size());
    rows.push_back(row.mismatched = &row);
  }
  const std::unique_ptr<Objective> objective = make_objective(settings.objective);
  Metrics metrics = objective->prepare(rows);
  if (settings.router_loss_coefficient(model) > 0) metrics["aux_loss"] = 0;
  if (auto* online = dynamic_cast<OnlineObjective*>(objective.get())) {
    Row row{{0}, {{0}}};
    imagine_samples(row);
    metrics.merge(online->judge({&row}));
  }
  return as_evaluation(metrics);
}

}  // namespace preftune
