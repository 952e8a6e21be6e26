// The loss that keeps a mixture's experts evenly used. For one row, with all layers pooled and the prompt counted
// once for each answer, it is experts * sum over e of (e's picks a token) * (e's mean probability).
#pragma once

#include "model/decoder.h"

namespace preftune::model {

// Returns the sum over the rows, as fp32 [1, 1]. Also tells the backward pass that the loss holds `weight` times that.
Buffer add_router_loss(Device& device, Decoder::Saved& saved, double weight);

}  // namespace preftune::model
