// How far a student's next-token distribution p is from its teacher's q, at each target of one micro-batch. With
// m = (1 - beta) p + beta q, it is KL(q, p) if beta is 0, KL(p, q) if it is 1, and else the generalised JSD,
// beta KL(q, m) + (1 - beta) KL(p, m).
//
// Both heads' logits exist only for a chunk of targets at a time, over this rank's share of the vocabulary.
#pragma once

#include <span>
#include <vector>

#include "backend/divergence_operations.h"
#include "nn/head.h"

namespace preftune::nn {

struct DivergenceSettings {
  float beta = 0;
  float temperature = 1;
  int64_t compared_tokens = 0;  // Both softmaxes run over so many of the first rows of the heads.
  int64_t chunk = 0;            // The most targets whose logits exist at once.
};

class Divergence {
 public:
  // A head with its model's last hidden states, [tokens, hidden]. Only the head is needed until backward().
  struct Input {
    const Head& head;
    const Tensor& hidden;
  };

  // The forward pass. The heads have the same number of rows. It finishes `readback`.
  Divergence(Input student, Input teacher, const data::Targets& targets, const DivergenceSettings& settings,
             Readback& readback);

  // Adds to the student's `hidden_gradient`, as Head::backward() does. It can be called once.
  void backward(const data::Targets& targets, std::span<const float> gradients, const Tensor& hidden_gradient) const;

  // One of each for a target. The entropy is the student's.
  std::vector<float> divergences;
  std::vector<float> entropies;

 private:
  struct Side {
    Side(Input input, const data::Targets& targets, int64_t chunk);

    void compute_logits(Range targets) const;

    const Head* head;
    Buffer sources;      // [targets, hidden]
    Buffer logits;       // A chunk's. After the forward pass the last one's, which need not be computed again.
    Buffer log_sum_exp;  // [1, targets]
  };

  op::Distribution distribution(const Side& side, Range targets) const;
  void normalise(Range targets, const Tensor& no_labels, Readback& readback);

  DivergenceSettings settings_;
  Side student_;
  Side teacher_;
  int64_t columns_;  // Of this rank's share, that are compared.
  std::vector<float> student_kls_;
};

}  // namespace preftune::nn
