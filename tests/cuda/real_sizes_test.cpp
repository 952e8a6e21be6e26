// The products of real models, against float64. The emulator takes them scaled down.
#include <gtest/gtest.h>

#include <vector>

#include "cases/large_product.h"
#include "cuda/loaded_module.h"

namespace preftune::cases {
namespace {

struct Layer {
  int64_t inputs;
  int64_t outputs;
  bool is_head = false;
  bool has_experts = false;
};

class RealSizes : public testing::TestWithParam<DType> {
 protected:
  void expect_right_and_fast(const Layer& layer, int64_t tokens) {
    const DType dtype = GetParam();
    const bool small = is_emulated(*gpu);
    const auto width = [&](int64_t real) {
      return small ? round_up(ceil_div(real, real > 20000 ? 512 : 128), 8) : real;
    };
    if (small) tokens = tokens / 128 + 1;
    const auto matrix = [](DType type, int64_t rows, int64_t cols) { return Tensor::dense(nullptr, type, rows, cols); };
    const Tensor in = matrix(dtype, tokens, width(layer.inputs));
    const Tensor gradient = matrix(dtype, tokens, width(layer.outputs));
    const Tensor weight = matrix(dtype, gradient.cols, in.cols);
    for (const op::Matmul& product :
         {op::Matmul{matrix(layer.is_head ? kFp32 : dtype, tokens, weight.rows), in, weight, false, true},
          {in, gradient, weight},
          {matrix(kFp32, weight.rows, weight.cols), gradient, in, true, false, true}}) {
      const Check check = check_of(ProductShape(product, layer.has_experts), tokens);
      const int64_t fallbacks = gpu->fallback_products();
      EXPECT_EQ(check.run(*gpu), "") << check.name;
      EXPECT_EQ(gpu->fallback_products(), fallbacks) << "cuBLASLt has no algorithm for " << check.name;
    }
  }

  std::unique_ptr<Backend> gpu = module_under_test().open(0);
};

TEST_P(RealSizes, ProductsAreRightAndNoneFallsBack) {
  if (GetParam() == DType::kBf16 && !gpu->info().runs_bf16) GTEST_SKIP() << "this GPU has no bf16";
  // SmolLM2-135M, Qwen2.5-1.5B, Llama-3-8B with LoRA's two matrices, and Mixtral's experts.
  const std::vector<Layer> blocks{
      {576, 960},    {1536, 576},   {1536, 17920}, {8960, 1536}, {4096, 6144},
      {14336, 4096}, {4096, 28672}, {4096, 48},    {16, 4096},   {4096, 14336, false, true}};
  for (const Layer& layer : blocks) {
    for (const int64_t tokens : {8191, 2731}) expect_right_and_fast(layer, tokens);
  }
  // The last two vocabularies are 32,001 and 50,257, padded as the head pads them.
  for (const Layer& head : {Layer{1536, 151936, true}, {4096, 128256, true}, {4096, 32008, true}, {768, 50264, true}})
    expect_right_and_fast(head, 2047);
}

INSTANTIATE_TEST_SUITE_P(Types, RealSizes, testing::Values(DType::kBf16, DType::kFp16, DType::kFp32),
                         [](const auto& instance) { return std::string(name_of(instance.param)); });

}  // namespace
}  // namespace preftune::cases
