// From hidden states to the log-probabilities of given tokens. Logits exist only for a chunk of targets at a time,
// over this rank's share of the vocabulary; the ranks exchange four numbers a target.
#pragma once

#include <span>
#include <vector>

#include "data/packing.h"
#include "nn/readback.h"
#include "nn/vocabulary.h"
#include "spec/model_spec.h"

namespace preftune::nn {

// The targets whose logits exist together. The short chunk comes first, since the last one is kept.
std::vector<Range> logit_chunks(int64_t targets, int64_t chunk);

// Of one row over the whole vocabulary.
struct Softmax {
  // `statistics` are the results of op::LogitStatistics on each rank of a tensor group in turn.
  Softmax(std::span<const float> statistics, int ranks, int64_t row);

  float entropy;
  float log_sum_exp;
  float label_logprob;
  bool label_is_likeliest;
};

class Head {
 public:
  struct Saved {
    // One of each for a target. `correct` is 1 where the label is the likeliest token.
    std::vector<float> logprobs, entropies, correct, log_sum_exp;
    float scale = 1;
    Buffer sources;      // [targets, hidden]
    Buffer labels;       // As rows of this rank's share.
    Buffer last_logits;  // The last chunk's, which the backward pass then need not compute again.
  };

  Head(const LayerContext& context, const VocabularyTable& table, const std::string& name, const spec::HeadSpec& spec);

  // `hidden` is [tokens, hidden]. `chunk` is the most targets whose logits exist at once. It finishes `readback`.
  Saved forward(const Tensor& hidden, const data::Targets& targets, int64_t chunk, Readback& readback,
                float temperature = 1) const;

  // Adds to `hidden_gradient`, which is still to be summed over the tensor group. One gradient a target.
  void backward(Saved saved, const data::Targets& targets, std::span<const float> logprob_gradients,
                const Tensor& hidden_gradient) const;

  // This rank's share of the raw logits after each of a few tokens: the first share().size() columns of
  // the fp32 result, which has a row for each source.
  Buffer logits(const Tensor& hidden, std::span<const int32_t> sources) const;
  Range share() const { return table_.share; }
  float soft_cap() const { return soft_cap_; }

 private:
  friend class Divergence;

  // Logits have a column for each row of the padded table.
  Tensor unpadded(const Tensor& logits) const { return logits.slice_cols({0, table_.share.size()}); }
  void compute_logits(const Tensor& logits, const Tensor& sources) const;
  // Adds to the parameters' gradients, and overwrites `sources` with its own, to save a buffer.
  void backward_from_logits(const Tensor& sources, const Tensor& gradient) const;
  Buffer gather_from_group(const Tensor& mine) const;

  LayerContext context_;
  VocabularyTable table_;
  float soft_cap_;
  float input_scale_;  // The head is linear, so HeadSpec::scale is applied as its inputs are gathered.
  const params::Parameter* bias_ = nullptr;
};

}  // namespace preftune::nn
