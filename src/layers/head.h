// From hidden states to the log-probabilities of given tokens. Logits exist only for a chunk of targets at a time,
// over this rank's share of the vocabulary; the ranks exchange three numbers a target.
#pragma once

#include <span>
#include <vector>

#include "data/packing.h"
#include "layers/vocabulary.h"

namespace preftune {

struct HeadSpec {
  bool bias = false;
  float soft_cap = 0;  // If positive, a logit z becomes soft_cap * tanh(z / soft_cap).
};

class Head {
 public:
  struct Record {
    std::vector<float> logprobs;  // One a target.
    std::vector<float> log_sum_exp;
    Buffer sources;      // [targets, hidden]
    Buffer labels;       // As rows of this rank's share.
    Buffer last_logits;  // The last chunk's, which the backward pass then need not compute again.
  };

  // `chunk` is the most targets whose logits exist at once.
  Head(const LayerContext& context, const VocabularyTable& table, const std::string& name, const HeadSpec& spec,
       int64_t chunk);

  // `hidden` and its gradient are [tokens, hidden]. `logprob_gradients` has one value a target.
  Record forward(const Tensor& hidden, const Targets& targets) const;
  Buffer backward(Record record, int64_t tokens, const Targets& targets,
                  std::span<const float> logprob_gradients) const;

  // This rank's share of the raw logits after each of a few tokens: fp32 [sources, share().size()].
  Buffer logits(const Tensor& hidden, std::span<const int32_t> sources) const;
  Range share() const { return table_.share; }
  float soft_cap() const { return soft_cap_; }

  // The whole vocabulary's logits after each of a few tokens, on the host: [sources, vocabulary].
  std::vector<float> whole_logits(const Tensor& hidden, std::span<const int32_t> sources) const;

 private:
  Buffer gather(const Tensor& hidden, std::span<const int32_t> sources) const;
  Buffer chunk_buffer(DType dtype, int64_t targets) const;
  Tensor chunk_view(const Tensor& buffer, Range chunk) const;
  std::vector<Range> chunks(int64_t targets) const;
  void compute_logits(const Tensor& logits, const Tensor& sources) const;
  std::vector<float> gather_from_group(const Tensor& mine) const;

  LayerContext context_;
  VocabularyTable table_;
  float soft_cap_;
  int64_t chunk_;
  const Parameter* bias_ = nullptr;
};

}  // namespace preftune
