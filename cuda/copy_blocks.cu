// Many small copies in one launch. Their list travels as a kernel argument.
#include <algorithm>

#include "base/range.h"
#include "cuda/kernels.h"
#include "cuda/lora.cuh"

namespace preftune::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
struct CopyList {
  static constexpr int kCapacity = 24;  // More than a block of any family has.

  struct Entry {
    Matrix<T> to{Tensor{}};
    Matrix<T> from{Tensor{}};
    int chunks_in_row = 0;
    int chunks = 0;
    float scale = 1;
  };

  Entry entries[kCapacity];
};

// The grid's y is the entry.
template <class T>
__global__ void __launch_bounds__(kThreads) copy_blocks_kernel(const __grid_constant__ CopyList<T> list) {
  const auto& entry = list.entries[blockIdx.y];
  const auto chunk = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (chunk >= entry.chunks) return;
  const int row = chunk / entry.chunks_in_row;
  const int col = chunk % entry.chunks_in_row * kChunk;
  Pack<kChunk> values = load<kChunk>(entry.from.at(row, col));
#pragma unroll
  for (float& value : values.values) value *= entry.scale;
  store(entry.to.at(row, col), values);
}

template <class T>
void launch_copies(std::span<const op::CopyBlocks::Block> blocks, cudaStream_t stream) {
  CopyList<T> list;
  int most = 0;
  for (size_t i = 0; i < blocks.size(); ++i) {
    const auto& [to, from, scale] = blocks[i];
    expect_chunks({to, from});
    expect_shape(to, {from});
    list.entries[i] = {to, from, static_cast<int>(to.cols / kChunk), static_cast<int>(to.size() / kChunk), scale};
    most = std::max(most, list.entries[i].chunks);
  }
  if (most > 0) launch(copy_blocks_kernel<T>, dim3(ceil_div(most, kThreads), blocks.size()), kThreads, 0, stream, list);
}

}  // namespace

void run(const op::CopyBlocks& op, const Context& context) {
  if (op.blocks.empty()) return;
  with_lora_type({op.blocks.front().to}, [&]<class T>() {
    for (size_t first = 0; first < op.blocks.size(); first += CopyList<T>::kCapacity) {
      const size_t count = std::min<size_t>(CopyList<T>::kCapacity, op.blocks.size() - first);
      launch_copies<T>(op.blocks.subspan(first, count), context.stream);
    }
  });
}

}  // namespace preftune::cuda
