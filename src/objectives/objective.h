// An objective is host code that maps log-probabilities to a loss and its gradient. It knows nothing of ranks,
// devices or micro-batches: every mean runs over the global batch.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "data/packing.h"

namespace preftune {

// By TRL's names. A row adds its share of the batch's value, so that the shares of all rows simply add up.
using Metrics = std::map<std::string, double>;

struct ObjectiveSettings {
  std::string name;
  double beta = 0;
  double label_smoothing = 0;
};

class Objective {
 public:
  virtual ~Objective() = default;

  virtual bool scores_prompts() const { return false; }
  virtual bool needs_reference() const { return false; }

  // Sees the whole global batch before any of its rows. Returns every metric, "loss" among them, at zero.
  virtual Metrics prepare(const Batch& batch) = 0;

  // Adds one row's share to the metrics, and sets the gradient of the batch's loss for each of its log-probabilities.
  virtual void loss(const Row& row, const TokenValues& logprobs, const TokenValues& gradients,
                    Metrics& metrics) const = 0;
};

std::unique_ptr<Objective> make_objective(const ObjectiveSettings& settings);

std::unique_ptr<Objective> make_orpo(const ObjectiveSettings& settings);
std::unique_ptr<Objective> make_dpo(const ObjectiveSettings& settings);

// A text's log-probability. The reference's is rounded in the same way, so the two cancel exactly at the first step.
float total_logprob(std::span<const float> logprobs);

}  // namespace preftune
