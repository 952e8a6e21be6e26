// Runs a global batch through a model: deals its rows to the data ranks, packs them into micro-batches, and adds up
// what comes out. Every method is collective, and gives the same result on all ranks.
#pragma once

#include "data/order.h"
#include "model/decoder.h"
#include "objectives/objective.h"
#include "train/runtime.h"

namespace preftune {

class BatchRunner {
 public:
  BatchRunner(const Runtime& runtime, const JobSettings& settings, const ModelConfig& model);

  // Leaves the batch's gradient in the model's parameters. The metrics include "grad_norm".
  Metrics train(Decoder& decoder, Objective& objective, const Batch& batch, int64_t step, GradientSum& sum) const;

  // All the rows are one batch, so each counts once. The keys begin with "eval_".
  Metrics evaluate(Decoder& decoder, Objective& objective, const Batch& rows) const;

  // Sets each row's reference scores. They are packed as train() packs them, which makes the rounding the same.
  void score_reference(Decoder& decoder, const Batch& batch) const;

 private:
  // What is the same for all the micro-batches of one batch.
  struct Pass {
    Decoder& decoder;
    const Objective& objective;
    double row_weight;
    bool backward;
    std::optional<RandomStream> dropout;
  };

  Metrics prepare(Objective& objective, const Batch& batch) const;
  void run(const Pass& pass, const Batch& rows, Metrics& metrics, GradientSum* sum) const;
  std::vector<Batch> my_micro_batches(const Batch& batch, int64_t most_rows) const;
  void add_up(Metrics& metrics) const;

  const Runtime& runtime_;
  int64_t train_rows_;
  int64_t eval_rows_;
  int64_t tokens_;
  std::optional<RandomStream> dropout_;
  double router_loss_ = 0;  // Its coefficient.
};

Batch all_rows(Dataset& dataset);

}  // namespace preftune
