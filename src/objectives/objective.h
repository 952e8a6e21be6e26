// An objective is host code that maps a model's scores to a loss and its gradient. It knows nothing of ranks, devices
// or micro-batches: every mean runs over the global batch.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "data/packing.h"

namespace preftune::objectives {

// By TRL's names. A row adds its share of the batch's value, so that the shares of all rows simply add up. A metric
// whose name begins with "min_" or "max_" is an extreme instead, and starts at infinity or its negative.
using Metrics = std::map<std::string, double>;

// What is computed for each target.
struct Reading {
  data::Scored scored = data::Scored::kAnswers;
  bool tokens = true;     // What the vocabulary head gives.
  bool scalars = false;   // What the scalar head gives: a reward, or a value.
  float temperature = 1;  // Divides the logits.
};

// Of one row. What the Reading does not ask for is empty.
struct RowScores {
  data::TokenValues logprobs;
  data::TokenValues entropies;
  data::TokenValues hits;  // 1 where the label is the likeliest token, else 0.
  data::TokenValues scalars;
};

// Of the batch's loss. They start at zero.
struct RowGradients {
  data::TokenValues logprobs;
  data::TokenValues scalars;
};

class Objective {
 public:
  virtual ~Objective() = default;

  virtual Reading reading() const { return {}; }

  // Whether it reads Row::reference, of its rows and of their mismatched rows. If the answers are sampled, it reads
  // Sample::reference_logprobs instead.
  virtual bool needs_reference() const { return false; }

  // The rows whose Row::preview must be set before prepare().
  virtual data::Batch previewed(const data::Batch& /*batch*/) const { return {}; }

  // Sees the whole global batch before any of its rows. Returns, at zero, every metric that these rows will give,
  // "loss" among them.
  virtual Metrics prepare(const data::Batch& batch) = 0;

  // Adds one row's share to the metrics, and sets its gradients.
  virtual void loss(const data::Row& row, const RowScores& scores, const RowGradients& gradients,
                    Metrics& metrics) const = 0;
};

// An objective on sampled answers. A batch's row holds a prompt and any of its samples.
class OnlineObjective : public Objective {
 public:
  // Sees a whole rollout once, with a row for each prompt that holds all its samples. Sets their advantages and
  // returns, and gives the rollout's own metrics, whole.
  virtual Metrics judge(const data::Batch& rollout) = 0;

  // What it carries from one rollout to the next, for a checkpoint.
  virtual std::map<std::string, double> state() const { return {}; }
  virtual void restore(const std::map<std::string, double>& /*state*/) {}
};

// A text's log-probability. The reference's is rounded in the same way, so the two cancel exactly at the first step.
float total_logprob(std::span<const float> logprobs);

}  // namespace preftune::objectives
