// The table of cases, CUDA against the CPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <string>
#include <vector>

#include "cases/builders.h"
#include "cases/cases.h"
#include "cpu/cpu_backend.h"
#include "cuda/loaded_module.h"

namespace preftune::cases {
namespace {

// The common table, and sizes at which our grids stop growing, so that each block goes round its loop.
std::vector<Case> cuda_cases() {
  std::vector<Case> cases = all_cases();
  const DType half = DType::kFp16;
  cases.push_back({"norm_backward/fp16/4200x264", half, Layout::kDense, norm_backward({half, 4200, 264}, true, true)});
  cases.push_back({"norm_backward/fp16/9x8200", half, Layout::kDense, norm_backward({half, 9, 8200}, true, true)});
  cases.push_back({"norm_forward/fp16/3x8200", half, Layout::kDense, norm_forward({half, 3, 8200}, true, true)});
  // The widest group that shares a block, and one whose sums do not fit into shared memory.
  for (const int64_t n : {512, 8200}) {
    cases.push_back({"head_norm_backward/fp16/9x2_groups_of_" + std::to_string(n), half, Layout::kDense,
                     head_norm_backward({half, 9, 2 * n}, n, true, {.kind = {.layer_norm = true}})});
  }
  // Rows that take each warp of the larger tiles round its loop.
  for (const int rank : {8, 24}) {
    cases.push_back({"lora_project/fp16/1024x520_rank" + std::to_string(rank), half, Layout::kDense,
                     lora_project(half, {1024, 520, {8}, rank}, false), 0, true});
  }
  cases.push_back({"sum_rows/fp16/66000x8", half, Layout::kDense, sum_rows({half, 66000, 8})});
  cases.push_back({"sum_squares/fp32/5x40001", DType::kFp32, Layout::kMisaligned, sum_squares(5, 40001)});
  return cases;
}

std::string operation_of(const Case& c) { return c.name.substr(0, c.name.find('/')); }

std::set<std::string> operation_names() {
  std::set<std::string> names;
  for (const Case& c : all_cases()) names.insert(operation_of(c));
  return names;
}

class CudaOperation : public testing::TestWithParam<std::string> {
 protected:
  std::vector<Case> runnable_cases() const {
    std::vector<Case> cases = cuda_cases();
    std::erase_if(cases, [&](const Case& c) { return operation_of(c) != GetParam() || !c.runs_on(gpu->info()); });
    EXPECT_FALSE(cases.empty());
    return cases;
  }

  std::unique_ptr<Backend> gpu = module_under_test().open(0);
};

TEST_P(CudaOperation, AgreesWithTheCpu) {
  const auto cpu = make_cpu_backend(1);
  for (const Case& c : runnable_cases()) EXPECT_EQ(compare(run_case(c, *gpu), run_on_host(c, *cpu)), "") << c.name;
}

// The second run of each case meets other scratch contents and cached plans, and on a real GPU other timing.
TEST_P(CudaOperation, RepeatsBitForBit) {
  const std::vector<Case> cases = runnable_cases();
  std::vector<Result> first;
  first.reserve(cases.size());
  for (const Case& c : cases) first.push_back(run_case(c, *gpu));
  for (size_t i = cases.size(); i-- > 0;) EXPECT_TRUE(run_case(cases[i], *gpu) == first[i]) << cases[i].name;
}

// An overflow in fp16 gives such logits. The step is done again, but must not leave its memory meanwhile.
TEST(CudaOperations, LogitsThatAreNotFiniteAreRoutedAsByThePlainLoop) {
  const auto usual = std::ranges::find(all_cases(), "route/fp32/37x2_of_8", &Case::name);
  ASSERT_NE(usual, all_cases().end());
  Case c = *usual;
  c.prepare = [&](Operands& operands) {
    auto route = std::get<op::Route>(usual->prepare(operands));
    route.logits = operands.updated("spoilt", {kFp32, 37, 8}, Accuracy::kScratch, [](float draw) {
      return draw < 0.3F ? NAN : draw < 0.8F ? -INFINITY : draw < 1.5F ? draw : INFINITY;
    });
    return route;
  };
  Result expected = run_plain(c);
  for (Output& output : expected) {
    if (output.dtype == kFp32) output.accuracy = Accuracy::kScratch;
  }
  EXPECT_EQ(compare(run_case(c, *module_under_test().open(0)), expected), "");
  EXPECT_EQ(compare(run_case(c, *make_cpu_backend(1)), expected), "");
}

// Three steps of three operations: one that is held back, one that is captured, and one that is replayed.
TEST(CudaOperations, GiveTheSameBitsWhenTheyRecur) {
  const auto gpu = module_under_test().open(0);
  const auto repeat = [&](const Case& c, bool recurring) {
    Operands operands(*gpu, c.layout);
    const Operation operation = c.prepare(operands);
    for (int step = 0; step < 3; ++step) {
      gpu->set_graph_capture(recurring);
      for (int i = 0; i < 3; ++i) run(*gpu, operation);
      gpu->set_graph_capture(false);
    }
    return operands.download();
  };
  for (const char* name : {"zero/fp16/33x64",
                           "copy/fp16/33x64_from_fp16",
                           "copy/fp16/5x7_from_fp32",
                           "scale/fp16/5x7_add",
                           "dequantize/fp16/5x7_double",
                           "add_bias/fp16/5x7",
                           "gather_rows/fp16/5x7",
                           "scatter_add_rows/fp16/5x7",
                           "norm_forward/fp16/5x7_in_place",
                           "head_norm_forward/fp16/1x7_by7",
                           "rotary/fp16/d24_first6",
                           "activation_forward/fp16/5x7_fused",
                           "matmul/fp16/nn_add_64x64x64",
                           "matmul/fp16/nt_bias_64x64x64",
                           "lora_project/fp16/three_modules",
                           "copy_blocks/fp16/3x150x24",
                           "quantised_matmul/fp16/half_blocks_double",
                           "attention_forward/fp16/decode_d16_long_window",
                           "convolution_forward/fp16/decode",
                           "delta_rule_forward/fp16/d48x32_decode",
                           "route/fp32/37x2_of_8",
                           "combine/fp16/37x2_of_8_weighted",
                           "grouped_matmul/fp16/nt_some_groups",
                           "grouped_quantised_matmul/fp16/nt_some_groups_double"}) {
    const auto c = std::ranges::find(all_cases(), name, &Case::name);
    ASSERT_NE(c, all_cases().end()) << name;
    EXPECT_TRUE(repeat(*c, true) == repeat(*c, false)) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(Table, CudaOperation, testing::ValuesIn(operation_names()),
                         [](const auto& instance) { return instance.param; });

}  // namespace
}  // namespace preftune::cases
