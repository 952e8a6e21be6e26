// cuda/cudnn.h in plain loops. Like cuDNN on sm_90, it wants a workspace for a backward pass that grows with the square
// of the length, and takes no head above 256.
#include "cuda/cudnn.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "emulator/counts.h"
#include "emulator/runtime.h"
#include "tensor/tensor.h"

namespace preftune::cuda {
namespace {

using emulator::Fault;

// One head of one sequence, widened.
class HeadRows {
 public:
  HeadRows(const RaggedShape& shape, const RaggedOperands::Ragged& tensor, int64_t stride, int sequence, int rows,
           int head)
      : values_(static_cast<size_t>(rows) * shape.head_size) {
    if (tensor.data == nullptr) return;
    require(tensor.offsets[0] == 0 && tensor.offsets[sequence + 1] - tensor.offsets[sequence] == rows * stride &&
                reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && stride % 8 == 0,
            "ragged sequences are aligned, and follow one another without a gap");
    const Tensor all{tensor.data, shape.dtype, rows, shape.head_size, stride};
    stored_ = all;
    stored_.data = all.address(0, tensor.offsets[sequence] + int64_t{head} * shape.head_size);
  }

  HeadRows& load() {
    if (!stored_.empty()) convert_on_host(wide(), stored_);
    return *this;
  }
  void store() { convert_on_host(stored_, wide()); }

  float dot(int row, const HeadRows& other, int other_row) const {
    return std::inner_product(at(row), at(row + 1), other.at(other_row), 0.0F);
  }
  void add(int row, float weight, const HeadRows& other, int other_row) {
    for (int64_t i = 0; i < stored_.cols; ++i) values_[row * stored_.cols + i] += weight * other.at(other_row)[i];
  }

 private:
  const float* at(int row) const { return values_.data() + row * stored_.cols; }
  Tensor wide() const { return view_of(values_).reshaped(stored_.rows, stored_.cols); }

  std::vector<float> values_;
  Tensor stored_;
};

// With the planted faults, a query sees one key too few, or every other call has slightly larger scores.
void attend(const RaggedShape& shape, const RaggedOperands& operands, int sequence, int kv_head, float scale) {
  const int queries = operands.query_counts[sequence];
  const int keys = operands.key_counts[sequence];
  require(queries <= keys && keys <= shape.longest && (queries == 0) == (keys == 0), "a sequence suits its plan");
  const auto of_keys = [&](const RaggedOperands::Ragged& tensor) {
    return HeadRows(shape, tensor, int64_t{shape.kv_heads} * shape.head_size, sequence, keys, kv_head);
  };
  const HeadRows k = of_keys(operands.k).load();
  const HeadRows v = of_keys(operands.v).load();
  HeadRows k_gradient = of_keys(operands.k_gradient);
  HeadRows v_gradient = of_keys(operands.v_gradient);
  const int group = shape.heads / shape.kv_heads;
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    const auto of_queries = [&](const RaggedOperands::Ragged& tensor, int64_t stride) {
      return HeadRows(shape, tensor, stride, sequence, queries, head);
    };
    const HeadRows q = of_queries(operands.q, shape.q_stride).load();
    const HeadRows out_gradient = of_queries(operands.out_gradient, shape.out_gradient_stride).load();
    HeadRows q_gradient = of_queries(operands.q_gradient, shape.q_gradient_stride);
    HeadRows out = of_queries(operands.out, shape.out_stride);
    float* const log_sum_exp = operands.log_sum_exp + (int64_t{sequence} * shape.heads + head) * shape.longest;
    if (shape.backward) {
      out.load();
      require(std::all_of(log_sum_exp, log_sum_exp + shape.longest, [](float x) { return !std::isnan(x); }),
              "the log-sum-exp is defined in its padding too");
    }
    for (int query = 0; query < queries; ++query) {
      const int end = keys - queries + query + 1;
      int begin = shape.window > 0 ? std::max(0, end - shape.window) : 0;
      if (emulator::planted_fault() == Fault::kCudnn && begin + 1 < end) ++begin;
      std::vector<double> scores(end);
      for (int key = begin; key < end; ++key) scores[key] = scale * q.dot(query, k, key);
      if (!shape.backward) {
        const double largest = *std::max_element(scores.begin() + begin, scores.end());
        double total = 0;
        for (int key = begin; key < end; ++key) total += std::exp(scores[key] - largest);
        log_sum_exp[query] = static_cast<float>(largest + std::log(total));
      }
      const float mean = shape.backward ? out_gradient.dot(query, out, query) : 0;
      for (int key = begin; key < end; ++key) {
        const auto weight = static_cast<float>(std::exp(scores[key] - log_sum_exp[query]));
        if (!shape.backward) {
          out.add(query, weight, v, key);
          continue;
        }
        const float gradient = scale * weight * (out_gradient.dot(query, v, key) - mean);
        q_gradient.add(query, gradient, k, key);
        k_gradient.add(key, gradient, q, query);
        v_gradient.add(key, weight, out_gradient, query);
      }
    }
    (shape.backward ? q_gradient : out).store();
  }
  if (!shape.backward) return;
  k_gradient.store();
  v_gradient.store();
}

class PlainPlan final : public CudnnPlan {
 public:
  explicit PlainPlan(const RaggedShape& shape) : shape_(shape) {}

  int64_t workspace_bytes() const override {
    return shape_.backward ? int64_t{2} * shape_.sequences * shape_.heads * shape_.longest * shape_.longest : 256;
  }

  void run(const RaggedOperands& operands, void* workspace, cudaStream_t stream) override {
    require(
        reinterpret_cast<uintptr_t>(workspace) % 256 == 0 && emulator::is_device_range(workspace, workspace_bytes()),
        "the workspace is aligned, and as large as the plan asks");
    const bool is_off = emulator::planted_fault() == Fault::kUnsteadyCudnn && ++calls_ % 3 == 0;
    ++emulator::counts().cudnn_calls;
    emulator::launch_on(stream, [=, shape = shape_] {
      std::memset(workspace, 0xFF, 256);
      if (emulator::planted_fault() == Fault::kStrayCudnn && shape.backward)
        static_cast<uint16_t*>(operands.q_gradient.data)[shape.q_gradient_stride - 1] = 0;
      for (int sequence = 0; sequence < shape.sequences; ++sequence) {
        for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head)
          attend(shape, operands, sequence, kv_head, shape.scale * (is_off ? 1 + 0x1p-16F : 1));
      }
    });
  }

 private:
  RaggedShape shape_;
  int64_t calls_ = 0;
};

class PlainCudnn final : public Cudnn {
 public:
  std::string version() const override { return "0.0.0"; }

  std::unique_ptr<CudnnPlan> plan(const RaggedShape& shape, std::string& reason) override {
    require(emulator::check_blocking_call() == cudaSuccess, "no collective is unfinished while a kernel is loaded");
    if (shape.head_size <= 256) return std::make_unique<PlainPlan>(shape);
    reason = "its heads end at 256";
    return nullptr;
  }
};

}  // namespace

std::unique_ptr<Cudnn> load_cudnn(std::string& reason) {
  if (emulator::planted_fault() != Fault::kNoCudnn) return std::make_unique<PlainCudnn>();
  reason = "the emulator was told that it is missing";
  return nullptr;
}

}  // namespace preftune::cuda
