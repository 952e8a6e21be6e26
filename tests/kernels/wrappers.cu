// Checks each wrapper of cuda/device.cuh against the formulas that the emulator is built on. On a real GPU, as
// wrappers_gpu_test, it shows whether the PTX is right and whether the emulator's results carry over. Run it first.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <numeric>
#include <vector>

#include "cuda/device.cuh"
#include "emulator/fragments.h"
#include "kernels/device_vector.h"

namespace preftune::cuda {
namespace {

using emulator::Position;

constexpr int kWarp = 32;

// Small integers, so that every product and sum is exact.
int a_value(int row, int col) { return (row * row + 3 * col + row * col) % 17 - 8; }
int b_value(int row, int col) { return (5 * row + col * col * col + row * col) % 19 - 9; }
int c_value(int row, int col) { return 8 * row + col; }

template <class T>
__global__ void mma_kernel(float* c, const T* a, const T* b) {
  const auto* a_words = reinterpret_cast<const uint32_t*>(a) + 4 * threadIdx.x;
  const auto* b_words = reinterpret_cast<const uint32_t*>(b) + 2 * threadIdx.x;
  c += 4 * threadIdx.x;
  const uint32_t left[4] = {a_words[0], a_words[1], a_words[2], a_words[3]};
  float sums[4] = {c[0], c[1], c[2], c[3]};
  mma<T>(sums, left, b_words[0], b_words[1]);
  for (int i = 0; i < 4; ++i) c[i] = sums[i];
}

// A matrix as the lanes hold it, `count` elements each.
template <class T, class Where, class Value>
std::vector<T> fragments(int count, Where where, Value value) {
  std::vector<T> elements;
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < count; ++i) {
      const Position position = where(lane, i);
      elements.push_back(static_cast<T>(static_cast<float>(value(position.row, position.col))));
    }
  }
  return elements;
}

template <class T>
bool mma_multiplies(cudaStream_t stream) {
  const DeviceVector<T> a(fragments<T>(8, emulator::a_position, a_value));
  const DeviceVector<T> b(fragments<T>(4, emulator::b_position, b_value));
  const DeviceVector<float> c(fragments<float>(4, emulator::c_position, c_value));
  launch(mma_kernel<T>, 1, kWarp, 0, stream, c.data(), a.data(), b.data());
  const auto expected = [](int row, int col) {
    int sum = c_value(row, col);
    for (int k = 0; k < 16; ++k) sum += a_value(row, k) * b_value(k, col);
    return sum;
  };
  return c.download() == fragments<float>(4, emulator::c_position, expected);
}

// Which row of shared memory a lane points at. Not its own, so that an instruction that ignored addresses would show.
__host__ __device__ int scattered(int lane) { return (5 * lane + 3) % kWarp; }

__global__ void ldmatrix_kernel(uint16_t* out, bool transposed) {
  auto* tile = dyn_smem<uint16_t>();
  for (int i = threadIdx.x; i < 8 * kWarp; i += kWarp) tile[i] = i;
  __syncwarp();
  uint32_t registers[4];
  if (transposed) {
    ldmatrix_transposed(registers, tile + 8 * scattered(threadIdx.x));
  } else {
    ldmatrix(registers, tile + 8 * scattered(threadIdx.x));
  }
  for (int i = 0; i < 8; ++i) out[8 * threadIdx.x + i] = registers[i / 2] >> (i % 2 * 16);
}

bool ldmatrix_distributes(cudaStream_t stream, bool transposed) {
  const DeviceVector<uint16_t> out(8 * kWarp);
  launch(ldmatrix_kernel, 1, kWarp, 16 * kWarp, stream, out.data(), transposed);
  const auto where = [&](int lane, int i) { return emulator::ldmatrix_position(lane, i, transposed); };
  return out.download() == fragments<uint16_t>(8, where, [](int row, int col) { return 8 * scattered(row) + col; });
}

// Two groups, each read by another thread after its own wait. Every third copy is not valid, and points far past the
// input, as those past the end of a tile may.
template <int kWords>
__global__ void copy_kernel(int* out, const int* in) {
  auto* shared = dyn_smem<int>();
  for (unsigned i = threadIdx.x; i < 2 * blockDim.x * kWords; i += blockDim.x) shared[i] = -7;
  __syncthreads();
  for (int group = 0; group < 2; ++group) {
    const int copy = group * blockDim.x + threadIdx.x;
    const bool valid = copy % 3 != 0;
    cp_async<4 * kWords>(shared + copy * kWords, in + copy * kWords + (valid ? 0 : int64_t{1} << 36), valid);
    cp_commit();
  }
  const auto pass_on = [&](int group) {
    __syncthreads();
    const int first = ((group + 1) * blockDim.x - 1 - threadIdx.x) * kWords;
    for (int i = first; i < first + kWords; ++i) out[i] = shared[i];
  };
  cp_wait<1>();
  pass_on(0);
  cp_wait<0>();
  pass_on(1);
}

template <int kWords>
bool cp_async_copies(cudaStream_t stream) {
  constexpr int kThreads = 2 * kWarp;
  std::vector<int> values(2 * kThreads * kWords);
  std::iota(values.begin(), values.end(), 1);
  const DeviceVector<int> in(values);
  const DeviceVector<int> out(values.size());
  launch(copy_kernel<kWords>, 1, kThreads, values.size() * sizeof(int), stream, out.data(), in.data());
  for (size_t i = 0; i < values.size(); ++i) {
    if (i / kWords % 3 == 0) values[i] = 0;
  }
  return out.download() == values;
}

__global__ void shuffle_kernel(int* out) {
  const int lane = threadIdx.x;
  out += 5 * lane;
  out[0] = __shfl_sync(0xFFFFFFFF, lane, 11, 8);
  out[1] = __shfl_xor_sync(0xFFFFFFFF, lane, 5);
  out[2] = __shfl_xor_sync(0xFFFFFFFF, lane, 16, 16);
  out[3] = __shfl_down_sync(0xFFFFFFFF, lane, 3);
  out[4] = __shfl_down_sync(0xFFFFFFFF, lane, 3, 8);
}

bool shuffles_exchange(cudaStream_t stream) {
  const DeviceVector<int> out(5 * kWarp);
  launch(shuffle_kernel, 1, kWarp, 0, stream, out.data());
  std::vector<int> expected;
  for (int lane = 0; lane < kWarp; ++lane) {
    expected.insert(expected.end(), {lane / 8 * 8 + 3, lane ^ 5, lane % 16, lane < 29 ? lane + 3 : lane,
                                     lane % 8 < 5 ? lane + 3 : lane});
  }
  return out.download() == expected;
}

__global__ void exp2_kernel(float* values) { values[threadIdx.x] = fast_exp2(values[threadIdx.x]); }

bool exp2_is_close(cudaStream_t stream) {
  const std::vector<float> inputs{0, -INFINITY, -130, 200, -125.5F, -20.3F, -0.7F, 1e-4F, 3.25F, 100.1F};
  const DeviceVector<float> values(inputs);
  launch(exp2_kernel, 1, inputs.size(), 0, stream, values.data());
  const std::vector<float> results = values.download();
  bool close = results[0] == 1 && results[1] == 0 && results[2] == 0 && results[3] == INFINITY;
  for (size_t i = 4; i < inputs.size(); ++i) close &= std::abs(results[i] / std::exp2(double{inputs[i]}) - 1) < 0x1p-21;
  return close;
}

__global__ void last_word_kernel(int* out, int words) {
  if (threadIdx.x == 0) dyn_smem<int>()[words - 1] = words;
  __syncthreads();
  if (threadIdx.x == kWarp) *out = dyn_smem<int>()[words - 1];
}

bool all_shared_memory_is_usable(cudaStream_t stream, int bytes) {
  const DeviceVector<int> out(1);
  launch(last_word_kernel, 1, 2 * kWarp, bytes, stream, out.data(), bytes / 4);
  return out.download()[0] == bytes / 4;
}

int count_failures() {
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, 0), "cudaGetDeviceProperties");
  std::printf("%s, sm_%d%d\n", gpu.name, gpu.major, gpu.minor);
  const Stream owner = make_stream(Priority::kNormal);
  cudaStream_t stream = owner.get();

  int failures = 0;
  const auto report = [&](const char* name, bool passed) {
    std::printf("%-6s %s\n", passed ? "ok" : "FAILED", name);
    failures += passed ? 0 : 1;
  };
  report("launch with all shared memory",
         all_shared_memory_is_usable(stream, static_cast<int>(gpu.sharedMemPerBlockOptin)));
  report("shuffles", shuffles_exchange(stream));
  report("fast_exp2", exp2_is_close(stream));
  report("cp_async, 4 bytes", cp_async_copies<1>(stream));
  report("cp_async, 16 bytes", cp_async_copies<4>(stream));
  report("ldmatrix", ldmatrix_distributes(stream, false));
  report("ldmatrix_transposed", ldmatrix_distributes(stream, true));
  report("mma, fp16", mma_multiplies<__half>(stream));
  if (gpu.major >= 8) report("mma, bf16", mma_multiplies<__nv_bfloat16>(stream));
  return failures;
}

}  // namespace
}  // namespace preftune::cuda

int main() {
  try {
    return preftune::cuda::count_failures() == 0 ? 0 : 1;
  } catch (const std::exception& error) {
    std::printf("FAILED %s\n", error.what());
    return 1;
  }
}
