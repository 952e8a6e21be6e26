// LoRA adapters, as PEFT stores them. Inside preftune a tensor has the model's own name, without PEFT's
// "base_model.model.": "model.layers.0.self_attn.q_proj.lora_A.weight", or "lm_head.weight" for a module saved whole.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "hf/weight_map.h"
#include "tensor/tensor_source.h"

namespace preftune::hf {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
inline constexpr std::string_view kAdapterPrefix = "base_model.model.";
// PEFT moves a module that it wraps under this name.
inline constexpr std::string_view kPeftWrapper = ".base_layer";
inline constexpr std::string_view kLoraASuffix = ".lora_A.weight";
inline constexpr std::string_view kLoraBSuffix = ".lora_B.weight";

inline bool is_lora_factor(std::string_view tensor) {
  return tensor.ends_with(kLoraASuffix) || tensor.ends_with(kLoraBSuffix);
}

struct AdapterConfig {
  std::string base_model;  // base_model_name_or_path
  std::string revision;    // Empty: "main".
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rslora = false;
  std::vector<std::string> target_modules;  // Ends of modules' dotted names.
  std::vector<std::string> modules_to_save;
  bool for_rewards = false;  // task_type is SEQ_CLS, and not CAUSAL_LM.
  // Where PEFT has given fused experts a multiple of the rank, `rank` is that multiple, and `alpha` keeps the scale.
  // The other modules' factors are padded with zeros, which get no gradient and so stay zero.
  int64_t rank_padding = 1;

  double scale() const;  // alpha / rank, or alpha / sqrt(rank) with rsLoRA.
  double alpha_before_padding() const;
};

// The text of adapter_config.json, and the reverse. Parsing refuses whatever would change the result and is not in
// the record above. `origin` names the file in messages.
std::string adapter_config_text(const AdapterConfig& config);
AdapterConfig parse_adapter_config(const std::string& text, const std::string& origin);

class AdapterFolder : public TensorSource {
 public:
  // Throws InputError. The tensors decide which modules are adapted, so where target_modules is a regular expression,
  // or layers_to_transform narrows it, config().target_modules lists the whole names of those that have tensors.
  // PEFT also stores embeddings whole, unasked, if they were resized; config().modules_to_save then lists them too.
  // An adapter that holds a score head is for rewards, whatever its task_type.
  explicit AdapterFolder(const std::filesystem::path& folder);
  // Of a checkpoint: the folder has only the configuration, and the tensors have their logical names.
  AdapterFolder(const std::filesystem::path& folder, std::vector<TensorInfo> tensors,
                std::unique_ptr<TensorSource> source);
  ~AdapterFolder() override;

  // Comes before the rest is used, with the map of the base model. It gives the tensors their logical names, unpacks
  // the factors of fused experts (target_parameters), and leaves out a vision tower's that were never trained.
  void fit_to(const WeightMap& map);

  const AdapterConfig& config() const;
  std::vector<TensorInfo> tensors() const;
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override;

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

}  // namespace preftune::hf
