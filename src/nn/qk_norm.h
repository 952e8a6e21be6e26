// The norm of attention's queries, or of its keys: of each head by itself, or of all heads together.
#pragma once

#include <string>

#include "nn/norm.h"

namespace preftune::nn {

class QkNorm {
 public:
  // There are `heads` over the whole tensor group, of which this rank holds `mine`.
  QkNorm(const LayerContext& context, const std::string& name, const spec::AttentionSpec& attention,
         const spec::NormSpec& norm, int heads, const params::OutputShard& mine);

  // Normalises this rank's heads, [tokens, mine * head_size], in place. Returns what backward() needs.
  Buffer forward(const Tensor& heads) const;
  // Turns the gradient of the result into that of the input, in place.
  void backward(const Tensor& saved, const Tensor& gradient) const;

 private:
  LayerContext context_;
  bool spans_ranks_;
  int64_t all_columns_;
  Range held_;   // Of all the columns.
  Range owned_;  // Without the heads that an earlier rank holds too.
  HeadNorm norm_;
};

}  // namespace preftune::nn
