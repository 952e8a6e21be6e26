// Picks tokens from logits that stay on the device, divided among the ranks of a tensor group. A token is the largest
// of logit + Gumbel noise, and the noise depends on the draw's key and the token alone, so the ranks need only compare
// their winners.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/sampling_operations.h"
#include "generate/settings.h"
#include "parallel/mesh.h"

namespace preftune::generate {

struct Draw {
  uint64_t key = 0;
  bool may_end = true;
  std::array<std::span<const int32_t>, 2> text;  // The prompt and what has followed it, for the repetition penalty.
};

struct SampledToken {
  int32_t token = 0;
  float logprob = 0;   // With no filter, no penalty and no token suppressed.
  int64_t copies = 1;  // How many positions it fills, up to the length limit. A StandInSampler skips passes with it.
};

class Sampler {
 public:
  // `share` is this rank's part of the vocabulary. The settings must outlive the sampler.
  Sampler(Device& device, const parallel::Axis& tensor, int64_t vocabulary, Range share, float soft_cap,
          const GenerationSettings& settings)
      : device_(device),
        tensor_(tensor),
        vocabulary_(vocabulary),
        share_(share),
        soft_cap_(soft_cap),
        settings_(settings) {}

  // `logits` are raw: fp32 [draws, share]. Collective, and waits for the device once. Throws Error if one is not
  // finite.
  std::vector<SampledToken> sample(const Tensor& logits, std::span<const Draw> draws) const;

 private:
  struct Winner {
    int32_t token = 0;
    float logit = 0;           // As a candidate.
    double log_partition = 0;  // Of the row's logits before any penalty.
  };

  Buffer suppressed_columns(std::span<const Draw> draws, Range tokens) const;
  Buffer penalized(const Tensor& logits, std::span<const Draw> draws) const;
  double without_penalty(const Winner& winner, const Draw& draw) const;
  std::vector<Winner> pick(const Tensor& logits, const op::Candidates& candidates, const Tensor& keys,
                           const Tensor& thresholds) const;
  Buffer filter_thresholds(const op::Candidates& candidates, std::span<const Draw> draws) const;
  std::vector<float> gather(const Tensor& mine) const;

  Device& device_;
  const parallel::Axis& tensor_;
  int64_t vocabulary_;
  Range share_;
  float soft_cap_;
  const GenerationSettings& settings_;
};

}  // namespace preftune::generate
