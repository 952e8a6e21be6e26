// Runs a global batch through a model: partitions its rows among the data ranks, packs them into micro-batches, and
// adds up what comes out. Every method is collective, and gives the same result on all ranks.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "data/order.h"
#include "job/settings.h"
#include "load/loaded_model.h"
#include "objectives/objective.h"

namespace preftune::train {

// One value for each of a completion's targets, of the Outputs that were asked for.
struct CompletionScores {
  std::vector<float> logprobs;
  std::vector<float> scalars;
};

// The frozen model that an objective's divergence is measured from. Its head has as many rows as the student's.
struct Teacher {
  load::LoadedModel* model = nullptr;
  int64_t compared_tokens = 0;  // The first rows, which both models had to begin with.
};

class BatchRunner {
 public:
  using Dropout = std::optional<RandomStream>;

  BatchRunner(const runtime::ParallelContext& place, const job::MicroBatchSettings& settings, load::LoadedModel& model)
      : place_(place), model_(model), settings_(settings) {}

  const job::MicroBatchSettings& settings() const { return settings_; }
  // A runner whose every pass has the micro-batches of an evaluation.
  BatchRunner for_evaluation() const {
    BatchRunner runner = *this;
    runner.settings_.train_rows = settings_.eval_rows;
    return runner;
  }

  // The model must outlive this.
  void set_teacher(const Teacher& teacher) { teacher_ = teacher; }
  const std::optional<Teacher>& teacher() const { return teacher_; }

  // The forward and backward passes, with the loss times `loss_scale`. Returns this rank's share of the metrics: the
  // caller finishes `sum`, and then calls all_reduce().
  objectives::Metrics train(objectives::Objective& objective, const data::Batch& batch, const Dropout& dropout,
                            double loss_scale, params::GradReducer& sum) const;

  void all_reduce(const objectives::Objective& objective, objectives::Metrics& metrics) const;

  // Sets Completion::policy_logprob in the rows that the objective wants scored before it computes any loss.
  void pre_pass(const objectives::Objective& objective, const data::Batch& batch, const Dropout& dropout = {}) const;

  // All the rows are one batch, so each counts once.
  objectives::Metrics evaluate(objectives::Objective& objective, const data::Batch& rows) const;

  // For each row and completion, with no gradient. The rows are packed as train() packs them, so they round alike.
  std::vector<std::vector<CompletionScores>> forward_only(const data::Batch& batch, const objectives::Outputs& outputs,
                                                          const Dropout& dropout = {}) const;

  // Sets `total`, which is Completion::reference_logprob or policy_logprob, to each completion's log-probability.
  void score(const data::Batch& batch, std::optional<float> data::Completion::* total,
             const Dropout& dropout = {}) const;

 private:
  struct Pass;

  // With `router_weight` it also computes the balancing loss, where each row's counts that much times its coefficient.
  Pass forward(const data::Batch& rows, const objectives::Outputs& outputs, const Dropout& dropout, nn::Keep keep,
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
  job::MicroBatchSettings settings_;
  std::optional<Teacher> teacher_;
};

int64_t targets_of(const data::Completion& completion, data::Scored scored);

}  // namespace preftune::train
