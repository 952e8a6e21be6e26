// Weights that are published in MXFP4 (tensor/mxfp4.h), as quant_method mxfp4 stores them. For a tensor NAME of the
// shape
// [..., outputs, inputs]:
//   NAME_blocks  U8 [..., outputs, inputs / 32, 16]   two codes a byte, the first in the low half
//   NAME_scales  U8 [..., outputs, inputs / 32]
// It is read as the bf16 tensor that holds the same values.
#pragma once

#include <map>
#include <string>

#include "hf/stored_tensor.h"

namespace preftune::hf {

// Replaces each such pair by one tensor NAME. Throws InputError.
void join_mxfp4_pairs(std::map<std::string, StoredTensor>& tensors);

// Fills the dense bf16 tensor `to` with a box of such a tensor.
void read_mxfp4(const StoredTensor& tensor, const Box& box, const Tensor& to);

}  // namespace preftune::hf
