// An objective is host code that maps a model's scores to a loss and its gradient. It knows nothing of ranks, devices
// or micro-batches: every mean runs over the global batch.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/packing.h"

namespace preftune::objectives {

// By TRL's names. A row adds its share of the batch's value, so that the shares of all rows simply add up.
using Metrics = std::map<std::string, double>;

// How the ranks' values of a metric are combined. An extreme starts at infinity or its negative.
enum class Reduction : uint8_t { kSum, kMin, kMax };

// What a forward pass is asked to compute for each target.
struct Outputs {
  data::Scored scored = data::Scored::kCompletions;
  bool tokens = true;     // What the vocabulary head gives.
  bool scalars = false;   // What the scalar head gives: a reward, or a value.
  float temperature = 1;  // Divides the logits.
  // If set, the head gives its divergence from the teacher's with this beta, in place of the labels' scores.
  std::optional<float> divergence;
};

// Of one row. What Outputs does not ask for is empty.
struct RowScores {
  data::TokenValues logprobs;
  data::TokenValues entropies;
  data::TokenValues correct;  // 1 where the label is the likeliest token, else 0.
  data::TokenValues scalars;
  data::TokenValues divergences;
};

// Of the batch's loss. They start at zero.
struct RowGradients {
  data::TokenValues logprobs;
  data::TokenValues scalars;
  data::TokenValues divergences;
};

class Objective {
 public:
  virtual ~Objective() = default;

  virtual Outputs outputs() const { return {}; }

  // Whether it reads Completion::reference_logprob, of its rows and of their mismatched rows. If the completions are
  // sampled, it reads Rollout::reference_logprobs instead.
  virtual bool needs_reference() const { return false; }

  // The rows whose Completion::policy_logprob a forward pass must set before prepare().
  virtual data::Batch pre_pass_rows(const data::Batch& /*batch*/) const { return {}; }

  // Sees the whole global batch before any of its rows. Returns, at zero, every metric that these rows will give,
  // "loss" among them.
  virtual Metrics prepare(const data::Batch& batch) = 0;

  virtual Reduction reduction_of(const std::string& /*metric*/) const { return Reduction::kSum; }

  // Adds one row's share to the metrics, and sets its gradients.
  virtual void loss(const data::Example& row, const RowScores& scores, const RowGradients& gradients,
                    Metrics& metrics) const = 0;
};

struct KlPenalty {
  double kl = 0;            // To the reference, of a whole completion on average.
  std::string_view option;  // That sets the penalty's weight.
};

// An objective on sampled completions. A batch's row holds a prompt and any of its samples.
class OnlineObjective : public Objective {
 public:
  // Sees all of a step's rollouts once, with a row for each prompt. Sets their advantages and returns, and gives their
  // metrics, which need no reduction over the ranks.
  virtual Metrics compute_advantages(const data::Batch& rollout) = 0;

  // Whether compute_advantages() reads Rollout::old_logprobs.
  virtual bool needs_old_logprobs() const { return false; }

  // Nothing if it has no KL penalty. `metrics` are a step's, with those of compute_advantages().
  virtual std::optional<KlPenalty> kl_penalty(const Metrics& metrics) const = 0;

  // What it carries from one step to the next, for a checkpoint.
  virtual std::map<std::string, double> state() const { return {}; }
  virtual void restore(const std::map<std::string, double>& /*state*/) {}
};

// A text's log-probability. The reference's is rounded in the same way, so the two cancel exactly at the first step.
float total_logprob(std::span<const float> logprobs);

}  // namespace preftune::objectives
