#include "load/starting_weights.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "hf/model_config.h"
#include "params/staging.h"

namespace preftune::load {

StartingWeights::StartingWeights(std::unique_ptr<TensorSource> base, spec::ModelSpec config,
                                 std::shared_ptr<hf::AdapterFolder> adapter, uint64_t seed)
    : base_(std::move(base)),
      config_(std::move(config)),
      adapter_(std::move(adapter)),
      random_(RandomStream(seed).fork("lora")),
      new_score_(seed, config_.initial_deviation) {
  for (const TensorInfo& tensor : adapter_ ? adapter_->tensors() : std::vector<TensorInfo>{})
    in_adapter_.insert(tensor.name);
}

void StartingWeights::read(const TensorInfo& tensor, const Box& box, const Tensor& to) {
  if (adapter_ && (hf::is_lora_factor(tensor.name) || in_adapter_.contains(tensor.name))) {
    adapter_->read(tensor, box, to);
  } else {
    read_without_adapter(tensor, box, to);
  }
}

void StartingWeights::read_without_adapter(const TensorInfo& tensor, const Box& box, const Tensor& to) {
  const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
  if (hf::is_lora_factor(tensor.name)) {
    initialise_adapter(tensor, box, to);
  } else if (module == spec::kValueHead) {
    const std::vector<float> zeros(to.cols);
    if (!to.empty()) convert_on_host(to, view_of(zeros));
  } else if ((module == spec::kScoreHead || module == hf::kOpenAssistantHead) && config_.scalar_head.empty()) {
    new_score_.read(tensor, box, to);
  } else if (module == config_.names.embedding || module == config_.names.head) {
    read_vocabulary(tensor, config_.vocabulary, box, to);
  } else if (config_.per_layer_embedding && module == config_.names.per_layer_embedding) {
    read_vocabulary(tensor, config_.per_layer_embedding->vocabulary, box, to);
  } else {
    base_->read(tensor, box, to);
  }
}

void StartingWeights::initialise_adapter(const TensorInfo& tensor, const Box& box, const Tensor& to) const {
  const RandomStream random = random_.fork(tensor.name);
  const double bound = tensor.name.ends_with(hf::kLoraASuffix) ? 1 / std::sqrt(static_cast<double>(tensor.cols())) : 0;
  std::vector<float> values(to.cols);
  for (int64_t row = 0; row < to.rows; ++row) {
    const int64_t first = (box.rows.begin + row) * tensor.cols() + box.cols.begin;
    for (int64_t col = 0; bound > 0 && col < to.cols; ++col) {
      values[col] = static_cast<float>(bound * (2 * random.uniform(first + col) - 1));
    }
    convert_on_host(to.slice_rows({row, row + 1}), view_of(values));
  }
}

void StartingWeights::read_vocabulary(TensorInfo tensor, int64_t known, const Box& box, const Tensor& to) {
  const bool is_bias = tensor.shape.size() == 1;
  if (config_.tied_head && tensor.name == config_.names.head + ".weight")
    tensor.name = config_.names.embedding + ".weight";
  tensor.shape[0] = known;
  const Range tokens = is_bias ? box.cols : box.rows;
  if (tokens.end <= known) {
    base_->read(tensor, box, to);
    return;
  }
  const auto box_of = [&](Range some) { return is_bias ? Box{box.rows, some} : Box{some, box.cols}; };
  const auto part_of = [&](Range some) {
    return is_bias ? to.slice_cols(some.shifted(-tokens.begin)) : to.slice_rows(some.shifted(-tokens.begin));
  };
  if (tokens.begin < known) base_->read(tensor, box_of({tokens.begin, known}), part_of({tokens.begin, known}));

  const int64_t width = is_bias ? 1 : box.cols.size();
  std::vector<double> sums(width);
  for (const Range some : params::staging_runs({0, known}, width)) {
    const Box piece = box_of(some);
    std::vector<float> values(piece.size());
    base_->read(tensor, piece, view_of(values).reshaped(piece.rows.size(), piece.cols.size()));
    for (size_t i = 0; i < values.size(); ++i) sums[i % width] += values[i] / static_cast<double>(known);
  }
  const std::vector<float> mean(sums.begin(), sums.end());
  for (int64_t token = std::max(known, tokens.begin); token < tokens.end; ++token) {
    convert_on_host(part_of({token, token + 1}), view_of(mean));
  }
}

}  // namespace preftune::load
