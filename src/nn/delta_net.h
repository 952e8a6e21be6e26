// The gated delta net, a mixer whose memory of a text is one state of a fixed size. A tensor group divides its key
// heads, each with its value heads. For the convolution and the rule, a context group divides that rank's heads again.
#pragma once

#include <string>
#include <vector>

#include "backend/delta_operations.h"
#include "nn/linear.h"
#include "nn/norm.h"
#include "nn/sublayer.h"

namespace preftune::nn {

class DeltaNet final : public Sublayer {
 public:
  DeltaNet(const LayerContext& context, const std::string& block, int64_t hidden, const spec::DeltaNetSpec& spec,
           float epsilon);

  Buffer forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                 std::unique_ptr<Saved>& saved) const override;
  Buffer backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                  const Tensor& out_gradient) const override;
  int64_t state_width() const override { return convolution_state().size() + spec_.key_size * columns_.v.size(); }
  Flops flops(const TextLengths& text) const override { return token_flops_ * static_cast<double>(text.tokens()); }

 private:
  struct Activations;

  // Of this rank's projections of the input. The convolution takes the first three.
  struct Columns {
    Columns(const spec::DeltaNetSpec& spec, int64_t key_heads, bool has_z = true);

    Range qkv() const { return {q.begin, v.end}; }

    Range q, k, v, z, b, a;
  };

  // The heads that this rank of a context group mixes, among those that it holds.
  struct MixedHeads {
    Range values;
    Columns columns;             // Of Activations::of_heads.
    std::vector<Range> weights;  // Of the convolution.
  };

  Range convolution_state() const { return columns_.qkv().scaled(spec_.convolution_width - 1); }
  MixedHeads mixed_heads(const ContextParallel& context) const;
  ContextParallel::Columns input_columns(const ContextParallel& context) const;
  ContextParallel::Columns value_columns(const ContextParallel& context) const;
  Buffer convolution_weight(const MixedHeads& heads) const;
  Buffer convolve(const Activations& own, const MixedHeads& heads, const op::Sequences& sequences,
                  const Tensor& cache) const;
  op::DeltaRule rule_of(const Activations& own, const MixedHeads& heads, const op::Sequences& sequences) const;
  void mix_backward(Activations& own, const TokenLayout& layout, const Tensor& gradient, Buffer of_mixed) const;
  Buffer normed(const Activations& own) const;
  Buffer gated(const Activations& own, const Tensor& normed) const;

  Device& device_;
  spec::DeltaNetSpec spec_;
  Range key_heads_;
  Range value_heads_;
  Columns columns_;
  Linear in_;
  const params::Parameter& convolution_;
  const params::Parameter& log_rate_;
  const params::Parameter& a_bias_;
  HeadNorm norm_;
  Linear out_;
  Flops token_flops_;
};

}  // namespace preftune::nn
