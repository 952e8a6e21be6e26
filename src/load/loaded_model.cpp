#include "load/loaded_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "hf/model_config.h"
#include "hf/model_weights.h"

namespace preftune::load {
namespace {

using Shapes = std::map<std::string, std::vector<int64_t>>;

void check_head_size(const ModelSource& source, const DeviceInfo& device) {
  for (const spec::AttentionSpec& attention : source.config.attentions()) {
    const int size = attention.head_size;
    if (size <= device.max_head_size && size % device.head_size_step == 0) continue;
    throw InputError("{} has heads of size {}, but attention on {} takes multiples of {} up to {}. Try another device.",
                     source.name, size, device.name, device.head_size_step, device.max_head_size);
  }
}

// A learnt tensor that the configuration has no place for means that the two do not belong together, and would be
// missing from the tuned model. Buffers, and a stored copy of a tied head, are no loss.
void check_nothing_is_left_over(const ModelSource& source, const Shapes& used) {
  const hf::ModelWeights* stored = source.stored_weights();
  if (stored == nullptr) return;
  const hf::WeightMap map = hf::family_in(source.files).weights;
  for (const TensorInfo& tensor : stored->tensors()) {
    if (!hf::is_parameter(tensor.name) || !tensor.name.starts_with(source.config.names.blocks)) continue;
    if (used.contains(tensor.name) || map.passes_through(tensor.name)) continue;
    throw InputError(
        "{}: the weights hold {}, for which config.json has no place. Restore the model's own config.json.",
        source.folder.string(), tensor.name);
  }
}

void check_adapter_fits(const ModelSource& source, const Shapes& used) {
  if (!source.loaded_adapter) return;
  for (const TensorInfo& tensor : source.loaded_adapter->tensors()) {
    if (used.contains(tensor.name) && used.at(tensor.name) == tensor.shape) continue;
    if (hf::is_lora_factor(tensor.name) && !tensor.name.starts_with(source.config.names.blocks)) {
      throw InputError(
          "the adapter has {}, but LoRA is run only inside the layers. Merge it with preftune-merge {} OUT "
          "--merge_lora, and use the merged model.",
          tensor.name, source.adapter_folder.string());
    }
    throw InputError(
        "the adapter's {}, of shape [{}], has no place in {}. Use the base that the adapter was made for: {}.",
        tensor.name, fmt::join(tensor.shape, ", "), source.name, source.loaded_adapter->config().base_model);
  }
}

params::Storage storage_of(const runtime::ParallelContext& place, const Blueprint& model) {
  // Frozen weights stay in their stored type where that is narrower. Inference, whose products may have a single row,
  // cannot afford to widen them each time.
  const DType compute = place.device.compute_type();
  return {.frozen_type = compute == DType::kFp32 && model.tuning.training ? model.stored_type : compute,
          .zero_stage = place.layout.zero_stage,
          .masters = model.masters,
          .keeps_reference = model.keeps_reference};
}

std::string count_of(const std::vector<TensorInfo>& tensors) {
  int64_t count = 0;
  for (const TensorInfo& tensor : tensors) count += spec::parameters_in(tensor);
  return format_count(count);
}

void announce(const ModelSource& source, const params::Parameters& parameters) {
  log_info("model      {}: {}, {} parameters{}", source.name, source.config.family,
           count_of(parameters.global_tensors()),
           source.stored_weights() == nullptr && !source.checkpoint_run ? ", from random weights" : "");
  if (source.stored_weights() != nullptr && source.stored_weights()->is_widened_from_fp8())
    log_info("           its FP8 weights are widened to bf16");
  if (const std::optional<WeightFormat> stored = source.config.stored_expert_format()) {
    if (const std::vector<TensorInfo> kept = parameters.quantised_tensors(*stored); kept.empty()) {
      log_info("           its {} experts are widened, to be trained", name_of(*stored));
    } else {
      log_info("           {} in {}, as they are stored", count_of(kept), name_of(*stored));
    }
  }
  if (const WeightFormat format = source.tuning.format; is_quantised(format))
    log_info("           {} in {}", count_of(parameters.quantised_tensors(format)), name_of(format));
  if (!source.adapter) return;
  log_info("           {} LoRA adapter of rank {} on {}{}", source.loaded_adapter ? "an existing" : "a new",
           source.adapter->rank,
           fmt::format("{:.200}", fmt::to_string(fmt::join(source.adapter->target_modules, ", "))),
           source.tuning.training
               ? fmt::format("; {} are trained", count_of(parameters.global_tensors(params::Role::kTrained)))
               : "");
}

}  // namespace

LoadedModel::LoadedModel(const runtime::ParallelContext& place, Blueprint plan)
    : blueprint(std::move(plan)),
      parameters(place.device, place.mesh, storage_of(place, blueprint)),
      decoder({place.device, place.mesh.tensor, parameters, blueprint.tuning, place.layout.sequence_parallel,
               &place.mesh.context},
              blueprint.config) {
  parameters.allocate();
}

void LoadedModel::load(const runtime::Runtime& runtime, const ModelSource& source, TensorSource* trained) {
  runtime.world().run_and_agree([&] {
    const std::vector<TensorInfo> tensors = parameters.global_tensors();
    Shapes used;
    for (const TensorInfo& tensor : tensors) used.emplace(tensor.name, tensor.shape);
    check_head_size(source, runtime.device().backend().info());
    check_nothing_is_left_over(source, used);
    check_adapter_fits(source, used);
    // Empty reads find a missing or misshapen tensor before the long ones begin.
    for (const TensorInfo& tensor : tensors) source.weights->read(tensor, {}, {});
    announce(source, parameters);
    parameters.load_frozen(*source.weights);
  });
  parameters.load_quantised(*source.weights, runtime.world());
  if (blueprint.keeps_reference) {
    load_trained(runtime.world(), *source.weights);
    parameters.keep_as_reference();
    if (trained == nullptr) return;
  }
  load_trained(runtime.world(), trained != nullptr ? *trained : *source.weights);
}

void LoadedModel::load_trained(const parallel::World& world, TensorSource& weights) {
  world.run_and_agree([&] { parameters.load_trained(weights); });
  parameters.all_gather_params();
}

}  // namespace preftune::load
