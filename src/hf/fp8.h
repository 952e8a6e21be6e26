// Matrices that are published in FP8 (E4M3), as quant_method fp8 stores them. NAME_scale_inv holds a scale for each of
// a grid of equal blocks, or one for the whole matrix. Each is read as the bf16 matrix that transformers widens it to.
// Fused experts have such a grid for each expert.
#pragma once

#include <map>
#include <string>

#include "hf/stored_tensor.h"

namespace preftune::hf {

// Attaches its scales to every such matrix, and removes the scales from `tensors`. Returns how many there are. Throws
// InputError.
int64_t attach_fp8_scales(std::map<std::string, StoredTensor>& tensors);

// Fills the dense bf16 tensor `to` with a box of such a matrix.
void read_fp8(const StoredTensor& matrix, const Box& box, const Tensor& to);

}  // namespace preftune::hf
