// The tensor-core instructions, which all lanes of a warp run together, and the rules that PTX sets for operands.
#pragma once

#include <cstdint>

#include "emulator/scheduler.h"

namespace preftune::emulator {

struct MmaOperands {
  float* c;
  const uint32_t* a;
  const uint32_t* b;
};

// Each takes the lanes' MmaOperands.
void mma_m16n8k8_fp16(const LaneOperands& lanes);
void mma_m16n8k16_fp16(const LaneOperands& lanes);
void mma_m16n8k16_bf16(const LaneOperands& lanes);

struct LdmatrixOperands {
  uint32_t* out;
  const void* row;
};

// Each takes the lanes' LdmatrixOperands.
void ldmatrix(const LaneOperands& lanes);
void ldmatrix_transposed(const LaneOperands& lanes);

// Each is a fault unless it holds.
void expect_ampere(const char* instruction);                                  // Or newer.
void expect_shared(const char* instruction, const void* address, int bytes);  // And aligned to `bytes`.

}  // namespace preftune::emulator
