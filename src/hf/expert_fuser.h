// Puts each expert's own tensors together again, for a family whose WeightMap writes them fused. Weights and biases are
// laid out as fused_experts.h says, and LoRA's factors as fused_lora.h says. Where gate and up have factors of their
// own, the fused pair has twice their rank: their A lie one below the other, and their B on a diagonal.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "hf/weight_map.h"
#include "spec/model_spec.h"

namespace preftune::hf {

// The same tensors, with those that make one fused tensor next to each other, by their experts' numbers.
std::vector<TensorInfo> in_writing_order(std::vector<TensorInfo> tensors, const WeightMap& map);

// It holds one expert's tensor at a time, or one layer's lora_B.
class ExpertFuser {
 public:
  // `tensors` are the logical ones, in writing order.
  ExpertFuser(const std::vector<TensorInfo>& tensors, const WeightMap& map);

  std::vector<TensorInfo> written() const;

  // Takes the next whole rows of the current logical tensor, and calls `write` with any written rows that they
  // complete.
  void append(const Tensor& rows, const std::function<void(const Tensor&)>& write);

  // The text of an adapter_config.json, with target_parameters for what PEFT does not take for a module.
  std::string adapter_config(const std::string& text) const;

 private:
  enum class Kind : uint8_t { kPlain, kWeight, kBias, kLoraA, kLoraB };

  // One written tensor.
  struct Target {
    std::string name;
    Kind kind = Kind::kPlain;
    TensorInfo first;     // The first of the logical tensors that make it, which have one shape.
    int64_t members = 1;  // Logical tensors: for each expert, one of each part.
    int64_t parts = 1;
    bool transposed = false;
    bool interleaved = false;

    int64_t experts() const { return members / parts; }
    TensorInfo info() const;
  };

  void place(const Target& target, const Tensor& rows);

  std::vector<Target> targets_;
  std::vector<std::string> modules_;     // Those that are adapted, and that PEFT takes for modules.
  std::vector<std::string> parameters_;  // Those that it takes for parameters.
  std::optional<FusedExperts> widened_;  // The parameter whose rank is that of several parts.
  size_t target_ = 0;
  int64_t member_ = 0;
  int64_t row_ = 0;
  std::vector<float> held_;
};

// Throws InputError if the adapted modules include some of a layer's experts but not all, which PEFT cannot express.
void check_adapts_whole_layers(const std::vector<std::string>& adapted, const spec::ModelSpec& model,
                               const WeightMap& map);

}  // namespace preftune::hf
