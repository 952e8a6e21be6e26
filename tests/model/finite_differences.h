// Checks a backward pass against central differences of its forward pass, in fp32 on one CPU rank.
#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "cpu/cpu_backend.h"
#include "nn/context.h"
#include "params/random_weights.h"
#include "tensor/boxes.h"

namespace preftune::model {

// A group of one rank, in which `mine` is all.
class LoneGroup final : public Group {
 public:
  void start_all_reduce(const Tensor& /*values*/) override {}
  void start_all_gather(const Tensor& all, const Tensor& mine) override { convert_on_host(all.flat(), mine.flat()); }
  void start_reduce_scatter(const Tensor& mine, const Tensor& all) override {
    convert_on_host(mine.flat(), all.flat());
  }
  void start_all_to_all(std::span<const Tensor> /*received*/, std::span<const Tensor> /*sent*/) override {}
  void finish_all() override {}
};

// Build the layers on `context`, call load(), run the backward pass of `loss`, and then compare.
class GradientCheck {
 public:
  using Loss = std::function<double()>;

  explicit GradientCheck(nn::PeftConfig config) : tuning_(std::move(config)) { parameters.begin_group(); }

  // Every value is random, LoRA's B and the norms' weights too, so that no term of a gradient vanishes.
  void load() {
    parameters.allocate();
    params::RandomWeights weights(1, 0.3F);
    parameters.load_frozen(weights);
    parameters.load_trained(weights);
    for (const params::TensorShard& shard : parameters.tensor_shards()) {
      if (shard.tensor.shape.size() == 1)
        step(master_of(shard), random(shard.tensor.name, 1, shard.box.cols.size()), 0.2F);
    }
  }

  Buffer random(const std::string& name, int64_t rows, int64_t cols) {
    Buffer values = device.activations(rows, cols);
    const TensorInfo tensor{name + " values", {rows, cols}};
    params::RandomWeights(2, 1).read(tensor, whole(tensor), values);
    return values;
  }

  static double dot(const Tensor& a, const Tensor& b) {
    double sum = 0;
    for (int64_t row = 0; row < a.rows; ++row) {
      for (int64_t col = 0; col < a.cols; ++col) sum += double{a.row<float>(row)[col]} * b.row<float>(row)[col];
    }
    return sum;
  }

  // The error of the slope of `loss` along `gradient` and along a random direction, relative to the gradient's norm.
  // A step that changes a token's experts crosses a jump in the loss, so a shorter one gets a second try.
  double error_of(const Tensor& values, const Tensor& gradient, const Loss& loss) {
    return std::min(error_of(values, gradient, loss, 4e-3), error_of(values, gradient, loss, 1e-3));
  }

  double error_of(const Tensor& values, const Tensor& gradient, const Loss& loss, double distance) {
    constexpr double kSmallestNorm = 0.3;  // Below it, the rounding of the loss outweighs the slope.
    const double norm = std::sqrt(dot(gradient, gradient));
    const Buffer other = random("direction", values.rows, values.cols);
    double error = 0;
    for (const Tensor& direction : {gradient, Tensor(other)}) {
      const double length = std::sqrt(dot(direction, direction));
      if (length == 0) continue;
      const auto size = static_cast<float>(distance / length);
      step(values, direction, size);
      const double above = loss();
      step(values, direction, -2 * size);
      const double below = loss();
      step(values, direction, size);
      error = std::max(error, std::abs((above - below) / (2 * distance) - dot(gradient, direction) / length));
    }
    return error / std::max(norm, kSmallestNorm);
  }

  // By the name of each trained tensor.
  std::map<std::string, double> parameter_errors(const Loss& loss) {
    std::map<std::string, double> errors;
    for (const params::TensorShard& shard : parameters.tensor_shards()) {
      const Tensor gradient = shard.in(parameters.optimizer_shards()[shard.shard].gradient);
      errors[shard.tensor.name] = std::max(errors[shard.tensor.name], error_of(master_of(shard), gradient, loss));
    }
    return errors;
  }

  Device device{make_cpu_backend(1), DType::kFp32};
  parallel::Mesh mesh{1, {}, {}, [](parallel::AxisKind, int, int) { return std::make_unique<LoneGroup>(); }};
  params::Parameters parameters{device, mesh, {}};
  const nn::LayerContext context{device, mesh.tensor, parameters, tuning_};

 private:
  Tensor master_of(const params::TensorShard& shard) const {
    return shard.in(parameters.optimizer_shards()[shard.shard].master);
  }
  void step(const Tensor& values, const Tensor& direction, float size) {
    device.run(op::Scale{.out = values, .in = direction, .scale = size, .accumulate = true});
  }

  nn::PeftConfig tuning_;
};

inline constexpr double kGradientTolerance = 0.01;

inline auto AreAllAccurate() {
  using namespace testing;
  return AllOf(Not(IsEmpty()), Each(Pair(_, Lt(kGradientTolerance))));
}

}  // namespace preftune::model
