// Runs a global batch through a model: deals its rows to the data ranks, packs them into micro-batches, and adds up
// what comes out. Every method is collective, and gives the same result on all ranks.
#pragma once

#include "data/dataset.h"
#include "data/order.h"
#include "load/loaded_model.h"
#include "objectives/objective.h"
#include "train/settings.h"

namespace preftune::train {

// One value for each of an answer's targets, of what the Reading asks for.
struct AnswerScores {
  std::vector<float> logprobs;
  std::vector<float> scalars;
};

class BatchRunner {
 public:
  using Dropout = std::optional<RandomStream>;

  BatchRunner(const runtime::ParallelContext& place, const JobSettings& settings, load::LoadedModel& model);

  // The forward and backward passes, with the loss times `loss_scale`. Returns this rank's share of the metrics: the
  // caller finishes `sum`, and then adds them up.
  objectives::Metrics train(objectives::Objective& objective, const data::Batch& batch, const Dropout& dropout,
                            double loss_scale, params::GradReducer& sum) const;

  void add_up(objectives::Metrics& metrics) const;

  // Gives the rows the scores that the objective wants to see before it computes any loss.
  void preview(const objectives::Objective& objective, const data::Batch& batch, const Dropout& dropout = {}) const;

  // All the rows are one batch, so each counts once. The keys are those of as_evaluation().
  objectives::Metrics evaluate(objectives::Objective& objective, const data::Batch& rows) const;

  // For each row and answer, with no gradient. The rows are packed as train() packs them, so they round alike.
  std::vector<std::vector<AnswerScores>> read(const data::Batch& batch, const objectives::Reading& reading,
                                              const Dropout& dropout = {}) const;

  // Sets `totals`, which is Row::reference or Row::preview, to each answer's log-probability.
  void score(const data::Batch& batch, std::vector<float> data::Row::* totals, const Dropout& dropout = {}) const;

 private:
  struct Pass;

  // With `router_weight` it also computes the balancing loss, where each row's counts that much times its coefficient.
  Pass forward(const data::Batch& rows, const objectives::Reading& reading, const Dropout& dropout, nn::Keep keep,
               std::optional<double> router_weight = {}) const;
  void add_loss(Pass& pass, const objectives::Objective& objective, const data::Batch& rows, size_t batch_rows,
                double loss_scale, objectives::Metrics& metrics) const;
  void backward(Pass pass, params::GradReducer& sum) const;
  objectives::Metrics prepare(objectives::Objective& objective, const data::Batch& batch) const;
  std::vector<data::Batch> my_micro_batches(const data::Batch& batch, int64_t most_rows) const;
  void in_rounds(const data::Batch& batch, int64_t most_rows, const char* task,
                 const std::function<void(const data::Batch&)>& work) const;

  runtime::ParallelContext place_;
  load::LoadedModel& model_;
  int64_t train_rows_;
  int64_t eval_rows_;
  double router_loss_;
};

// The same metrics, with "eval_" before each name.
objectives::Metrics as_evaluation(const objectives::Metrics& metrics);

int64_t targets_of(const data::Row& row, const data::Tokens& answer, data::Scored scored);

}  // namespace preftune::train
