#include "train/loaded_model.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "io/model_weights.h"

namespace preftune {
namespace {

void check_head_size(const ModelSource& source, const DeviceInfo& device) {
  const int size = source.config.attention.head_size;
  if (size <= device.max_head_size && size % device.head_size_step == 0) return;
  throw InputError("{} has heads of size {}, but attention on {} takes multiples of {} up to {}. Try another device.",
                   source.name, size, device.name, device.head_size_step, device.max_head_size);
}

// A learnt tensor that the configuration has no place for means that the two do not belong together, and would be
// missing from the tuned model. Buffers, and a stored copy of a tied head, are no loss.
void check_nothing_is_left_over(const ModelSource& source, const std::vector<TensorInfo>& used) {
  const auto* stored = dynamic_cast<const ModelWeights*>(source.weights.get());
  if (stored == nullptr) return;
  for (const TensorInfo& tensor : stored->tensors()) {
    const bool learnt = tensor.name.ends_with(".weight") || tensor.name.ends_with(".bias");
    if (!learnt || !tensor.name.starts_with(source.config.names.blocks)) continue;
    if (std::ranges::find(used, tensor.name, &TensorInfo::name) != used.end()) continue;
    throw InputError(
        "{}: the weights hold {}, for which config.json has no place. Restore the model's own config.json.",
        source.folder.string(), tensor.name);
  }
}

}  // namespace

LoadedModel::LoadedModel(const Runtime& runtime, const ModelSource& source, TensorSource& weights, Use use)
    : parameters(runtime.device()), decoder({runtime.device(), runtime.mesh().tensor, parameters}, source.config) {
  const std::vector<TensorInfo> tensors = parameters.global_tensors();
  runtime.world().together([&] {
    check_head_size(source, runtime.device().backend().info());
    check_nothing_is_left_over(source, tensors);
    // Empty reads find a missing or misshapen tensor before any memory is taken.
    for (const TensorInfo& tensor : tensors) weights.read(tensor, {}, {});
    parameters.allocate(use == Use::kTraining);
    parameters.load_weights(weights);
  });
  int64_t count = 0;
  for (const TensorInfo& tensor : tensors) count += tensor.rows() * tensor.cols();
  log_info("model      {}: {}, {} parameters{}", source.name, source.config.family, format_count(count),
           dynamic_cast<const ModelWeights*>(source.weights.get()) == nullptr ? ", from random weights" : "");
}

}  // namespace preftune
