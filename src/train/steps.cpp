#include "train/steps.h"

#include <algorithm>

#include "train/online/rollouts.h"
#include "train/sample_answers.h"

namespace preftune::train {

Steps::Outcome<StepTotals> OfflineSteps::take(const data::Batch& rows, int64_t step, double rate) {
  StepTotals totals{.sums = learner_.update(objective_, rows, dropout_of_step(settings_.job, step), rate),
                    .steps = 1,
                    .rows = std::ssize(rows)};
  for (const data::Row* row : rows) {
    totals.tokens += row->tokens();
    totals.flops += flops_.training(*row, objective_.reading());
  }
  for (const data::Row* row : objective_.previewed(rows)) totals.flops += flops_.forward(*row, {});
  return {totals};
}

Steps::Outcome<objectives::Metrics> OfflineSteps::evaluate(data::Dataset& rows, int64_t step) {
  objectives::Metrics metrics = learner_.runner.evaluate(objective_, data::batch_of(rows.rows));
  const Timers::Phase phase = place_.device.phase("sampling");
  return {std::move(metrics), sample_answers(place_, settings_, source_, learner_.model, rows, step)};
}

RandomStream dropout_of_step(const JobSettings& settings, int64_t step) {
  return RandomStream(settings.model.seed).fork("dropout").fork(step);
}

objectives::Metrics evaluation_keys(const JobSettings& settings, const spec::ModelSpec& model,
                                    const data::Dataset& held_out) {
  // Which keys there are depends on the kinds of rows, and not on their scores, which are still unknown.
  std::vector<data::Row> kinds;
  for (const data::Row& row : held_out.rows) {
    if (std::ranges::count(kinds, row.desirable, &data::Row::desirable) == 0) kinds.push_back(row);
  }
  data::Batch rows;
  for (data::Row& row : kinds) {
    row.reference = row.preview = std::vector<float>(row.answers.size());
    rows.push_back(row.mismatched = &row);
  }
  const std::unique_ptr<objectives::Objective> objective = objectives::make_objective(settings.objective);
  objectives::Metrics metrics = objective->prepare(rows);
  if (settings.router_loss_coefficient(model) > 0) metrics["aux_loss"] = 0;
  if (auto* online = dynamic_cast<objectives::OnlineObjective*>(objective.get())) {
    data::Row row{{0}, {{0}}};
    imagine_samples(row);
    metrics.merge(online->judge({&row}));
  }
  return as_evaluation(metrics);
}

}  // namespace preftune::train
