#include "merge/merged_weights.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "hf/adapter.h"
#include "hf/rounding_loss.h"
#include "tensor/boxes.h"

namespace preftune::merge {
namespace {

constexpr int64_t kTile = 32;      // Columns whose sums fit in registers.
constexpr int64_t kTileRows = 16;  // Rows that use a tile of A while it is in the cache.

std::vector<float> read_whole(TensorSource& source, const TensorInfo& tensor, int64_t stride) {
  std::vector<float> values(tensor.rows() * stride);
  source.read(tensor, whole(tensor), {values.data(), DType::kFp32, tensor.rows(), tensor.cols(), stride});
  return values;
}

// One row of B times kTile columns of A.
std::array<float, kTile> tile_product(const float* b, const float* a, int64_t rank, int64_t stride) {
  std::array<float, kTile> sums{};
  for (int64_t k = 0; k < rank; ++k, a += stride) {
#pragma GCC unroll 32
    for (int64_t i = 0; i < kTile; ++i) sums[i] += b[k] * a[i];
  }
  return sums;
}

}  // namespace

MergedWeights::MergedWeights(hf::ModelWeights& base, TensorSource& adapter, MergePlan plan)
    : base_(base), adapter_(adapter), plan_(std::move(plan)) {
  std::ranges::sort(plan_.trained, {}, &TensorInfo::name);
  take_base(base);
  if (!plan_.score.empty()) take_score();
  for (const TensorInfo& tensor : plan_.trained) {
    if (!hf::is_lora_factor(tensor.name)) take_whole(tensor);
  }
  for (const TensorInfo& tensor : plan_.trained) {
    if (tensor.name.ends_with(hf::kLoraASuffix)) take_factors(tensor);
  }
}

void MergedWeights::take_base(hf::ModelWeights& base) {
  for (const TensorInfo& tensor : base.tensors()) {
    if (!hf::is_parameter(tensor.name)) continue;
    if (!lies_in(tensor, {}) || whole(tensor).size() == 0) {
      refuse(fmt::format("has {} in the shape {}", tensor.name, format_shape(tensor.shape)));
    }
    weights_.emplace(tensor.name, Weight{&base, tensor});
  }
  std::set<std::string> needed = plan_.quantised;
  needed.insert(plan_.embedding);
  if (!plan_.tied && !plan_.head_from_embedding && plan_.score.empty()) needed.insert(plan_.head);
  for (const std::string& name : needed) {
    if (!weights_.contains(name)) refuse("lacks " + name);
  }
  if (plan_.tied) weights_.erase(plan_.head);
  if (plan_.head_from_embedding) weights_.insert_or_assign(plan_.head, weights_.at(plan_.embedding));
}

bool MergedWeights::is_of_head(const std::string& name) const {
  return name.starts_with(plan_.head.substr(0, plan_.head.rfind('.') + 1));
}

void MergedWeights::take_score() {
  std::erase_if(weights_, [&](const auto& weight) { return is_of_head(weight.first); });
  const auto trained = std::ranges::find(plan_.trained, plan_.score, &TensorInfo::name);
  if (trained != plan_.trained.end()) weights_.insert_or_assign(plan_.score, Weight{&adapter_, *trained});
  if (!weights_.contains(plan_.score)) refuse(fmt::format("lacks {}, and so does the adapter", plan_.score));
  const std::vector<int64_t>& shape = weights_.at(plan_.score).stored.shape;
  const std::vector<int64_t> needed{1, weights_.at(plan_.embedding).stored.cols()};
  if (shape == needed) return;
  refuse(fmt::format("needs {} in the shape {} to be a reward model, but it is {}", plan_.score, format_shape(needed),
                     format_shape(shape)));
}

void MergedWeights::take_whole(const TensorInfo& tensor) {
  const auto found = weights_.find(tensor.name);
  if (found == weights_.end()) refuse("lacks " + tensor.name);
  const std::vector<int64_t>& base_shape = found->second.stored.shape;
  std::vector<int64_t> fitting = base_shape;
  // The vocabulary may have another size, in the head's bias too.
  if (!tensor.shape.empty() &&
      (tensor.name == plan_.embedding || tensor.name == plan_.per_layer_embedding || is_of_head(tensor.name))) {
    fitting[0] = std::max<int64_t>(tensor.shape[0], 1);
  }
  if (tensor.shape != fitting) {
    refuse(fmt::format("has {} in the shape {}, and the adapter in {}", tensor.name, format_shape(base_shape),
                       format_shape(tensor.shape)));
  }
  found->second = {&adapter_, tensor};
  plan_.quantised.erase(tensor.name);
}

void MergedWeights::take_factors(const TensorInfo& a) {
  const std::string module = a.name.substr(0, a.name.size() - hf::kLoraASuffix.size());
  const std::string b_name = module + std::string(hf::kLoraBSuffix);
  const auto b = std::ranges::lower_bound(plan_.trained, b_name, {}, &TensorInfo::name);
  require(b != plan_.trained.end() && b->name == b_name && b->cols() == a.rows(), "an adapter's factors come in pairs");
  const auto found = weights_.find(module + ".weight");
  if (found == weights_.end()) refuse(fmt::format("lacks {}.weight", module));
  const std::vector<int64_t> product{b->rows(), a.cols()};
  if (found->second.stored.shape != product) {
    refuse(fmt::format("has {} in the shape {}, where the adapter needs {}", found->first,
                       format_shape(found->second.stored.shape), format_shape(product)));
  }
  found->second.factors = {a, *b};
}

void MergedWeights::refuse(const std::string& fault) const {
  throw InputError("{}: {}. Give the model that the adapter was trained on, with --model_name_or_path.",
                   plan_.base_name, fault);
}

std::vector<TensorInfo> MergedWeights::tensors() const {
  std::vector<TensorInfo> tensors;
  tensors.reserve(weights_.size());
  for (const auto& [name, weight] : weights_) tensors.push_back({name, weight.stored.shape});
  return tensors;
}

bool MergedWeights::keeps_update_in(DType dtype) {
  // No 16-bit type holds the quantised values, and finding out how near it comes would quantise the model twice.
  if (!plan_.quantised.empty()) return false;
  const std::vector<TensorInfo> in_base = base_.tensors();
  hf::RoundingLoss loss{dtype};
  for (const TensorInfo& tensor : tensors()) {
    const Box box{hf::sampled_rows(tensor), {0, tensor.cols()}};
    std::vector<float> merged(box.size());
    read(tensor, box, view_of(merged).reshaped(box.rows.size(), tensor.cols()));
    std::vector<float> start = merged;
    const auto stored = std::ranges::lower_bound(in_base, tensor.name, {}, &TensorInfo::name);
    if (stored != in_base.end() && *stored == tensor)
      base_.read(tensor, box, view_of(start).reshaped(box.rows.size(), tensor.cols()));
    loss.add(start, merged);
  }
  return loss.keeps_update();
}

void MergedWeights::prepare(const std::string& name, const Weight& weight) {
  prepared_.clear();
  const TensorInfo& matrix = weight.stored;
  if (weight.factors) {
    a_ = read_whole(adapter_, weight.factors->a, round_up(matrix.cols(), kTile));
    b_ = read_whole(adapter_, weight.factors->b, weight.factors->b.cols());
  }
  quantizer_.reset();
  if (plan_.quantised.contains(name)) {
    const int64_t words = code_columns(plan_.format, matrix.cols());
    code_words_.resize(matrix.rows() * words);
    codes_ = view_of(code_words_).reshaped(matrix.rows(), words);
    quantizer_ = make_quantizer(plan_.format, matrix);
    quantizer_->quantize(*weight.source, whole(matrix), codes_);
    quantizer_->finish();
  }
  prepared_ = name;
}

void MergedWeights::add_update(Range rows, int64_t rank, const Tensor& to) const {
  const auto scale = static_cast<float>(plan_.scale);
  const int64_t stride = round_up(to.cols, kTile);
  for (int64_t first = 0; first < to.rows; first += kTileRows) {
    for (int64_t col = 0; col < to.cols; col += kTile) {
      const int64_t width = std::min(kTile, to.cols - col);
      for (int64_t row = first; row < std::min(to.rows, first + kTileRows); ++row) {
        const std::array<float, kTile> sums = tile_product(&b_[(rows.begin + row) * rank], &a_[col], rank, stride);
        float* values = to.row<float>(row) + col;
        for (int64_t i = 0; i < width; ++i) values[i] += scale * sums[i];
      }
    }
  }
}

void MergedWeights::read(const TensorInfo& tensor, const Box& box, const Tensor& to) {
  const Weight& weight = weights_.at(tensor.name);
  require(tensor.shape == weight.stored.shape && box.cols == whole(tensor).cols, "merged weights are read in rows");
  if (prepared_ != tensor.name) prepare(tensor.name, weight);
  if (!weight.factors && !quantizer_) return weight.source->read(weight.stored, box, to);
  read_converted(box, DType::kFp32, to, [&](const Box& band, const Tensor& values) {
    if (quantizer_) {
      quantizer_->dequantize(values, band.rows, codes_.slice_rows(band.rows));
    } else {
      weight.source->read(weight.stored, band, values);
    }
    if (weight.factors) add_update(band.rows, weight.factors->a.rows(), values);
  });
}

}  // namespace preftune::merge
