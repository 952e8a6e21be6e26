// The fused operations of LoRA on a dense layer, which only a GPU runs. The rules at the top of operations.h hold, but
// that T has 16 bits, that every row is aligned to 16 bytes, and that every width is a multiple of kLoraStep.
//
// A layer has up to kMostLoraModules adapted modules of one rank. Their A matrices lie one below the other, and the
// "inner" activations of module m are columns [m rank, (m + 1) rank).
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "backend/operations.h"

namespace preftune::op {

inline constexpr int kLoraStep = 8;
inline constexpr int kMostLoraModules = 4;
// Above this, the kernels would read their small factors more often than the vendor's products do.
inline constexpr int kMostLoraRank = 64;

// For each block, to = scale * from. No two overlap.
struct CopyBlocks {
  struct Block {
    Tensor to;    // T
    Tensor from;  // T
    float scale = 1;
  };

  std::span<const Block> blocks;  // In host memory; read before the call returns.
};

// The adapters' input side. Below, drop(m, x) is op::Dropout with module m's seed, and x itself without row keys.
struct LoraInput {
  Tensor a;  // T [modules * rank, inputs]
  int rank = 0;
  float scale = 1;
  Tensor row_keys;  // int32 [1, tokens], optional
  std::array<uint32_t, kMostLoraModules> seeds{};
  uint32_t first_column = 0;
  float rate = 0;

  int modules() const { return static_cast<int>(a.rows / rank); }
};

// inner(m) = scale * drop(m, in) A(m)^T
struct LoraProject {
  Tensor inner;  // T [tokens, modules * rank]
  Tensor copy;   // Optional: the same again.
  Tensor in;     // T [tokens, inputs]
  LoraInput lora;
};

// in_gradient += scale * the sum over m of drop(m, inner_gradient(m) A(m))
struct LoraInputGradient {
  Tensor in_gradient;     // T [tokens, inputs]
  Tensor inner_gradient;  // T [tokens, modules * rank]
  LoraInput lora;
};

// a_gradient(m) += scale * inner_gradient(m)^T drop(m, in), and b_gradients[m] += out_gradients[m]^T inner(m)
struct LoraGradients {
  Tensor a_gradient;                                   // fp32 [modules * rank, inputs]
  std::array<Tensor, kMostLoraModules> b_gradients;    // fp32 [the module's outputs, rank]
  std::array<Tensor, kMostLoraModules> out_gradients;  // T [tokens, the module's outputs]
  Tensor inner_gradient;                               // T [tokens, modules * rank]
  Tensor inner;                                        // T [tokens, modules * rank]
  Tensor in;                                           // T [tokens, inputs]
  LoraInput lora;
};

}  // namespace preftune::op
