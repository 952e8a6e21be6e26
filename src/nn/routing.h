// Which experts each token goes to, and with what weights. All of it stays on the device.
#pragma once

#include "backend/device.h"
#include "backend/expert_operations.h"

namespace preftune::nn {

// Owns its tensors.
class Routing : public op::Routing {
 public:
  Routing() = default;
  // `logits` is fp32 [tokens, experts].
  Routing(Device& device, const Tensor& logits, int64_t k, bool normalised);

  // out[slot] = of_tokens[the slot's token]
  Buffer dispatch(Device& device, const Tensor& of_tokens) const;

 private:
  Buffer memory_;
};

}  // namespace preftune::nn
