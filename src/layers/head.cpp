#include "layers/head.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "layers/product.h"
#include "layers/row_scatter.h"

namespace preftune {
namespace {

// A row of op::LogitStatistics.
enum Statistic : uint8_t { kLargest, kSumOfExponentials, kLabelLogit, kWeightedLogits, kStatistics };

}  // namespace

Head::Head(const LayerContext& context, const VocabularyTable& table, const std::string& name, const HeadSpec& spec,
           int64_t chunk)
    : context_(context), table_(table), soft_cap_(spec.soft_cap), chunk_(chunk) {
  if (spec.bias)
    bias_ =
        &context.parameters.declare(split_outputs({name + ".bias", {table.size}}, {table.share}), table.weight.role);
}

Buffer Head::gather(const Tensor& hidden, std::span<const int32_t> sources) const {
  Buffer rows = context_.device.activations(std::ssize(sources), hidden.cols);
  context_.device.run(op::GatherRows{rows, hidden, context_.device.upload(view_of(sources))});
  return rows;
}

// Rows are padded, so that they stay aligned for tensor cores when the vocabulary's size is odd.
Buffer Head::chunk_buffer(DType dtype, int64_t targets) const {
  return context_.device.empty(dtype, std::min(targets, chunk_), round_up(table_.share.size(), 8));
}

Tensor Head::chunk_view(const Tensor& buffer, Range chunk) const {
  return view_of(buffer, {{0, chunk.size()}, {0, table_.share.size()}});
}

// The short chunk comes first, since the last one is kept.
std::vector<Range> Head::chunks(int64_t targets) const {
  std::vector<Range> result;
  for (int64_t end = targets; end > 0; end -= chunk_) result.push_back({std::max<int64_t>(0, end - chunk_), end});
  std::ranges::reverse(result);
  return result;
}

void Head::compute_logits(const Tensor& logits, const Tensor& sources) const {
  multiply(context_.device, logits, sources, table_.weight);
  if (bias_ != nullptr) context_.device.run(op::AddBias{logits, bias_->value});
}

std::vector<float> Head::gather_from_group(const Tensor& mine) const {
  const Buffer all = context_.device.empty(DType::kFp32, context_.tensor.size(), mine.size());
  context_.tensor.device().all_gather(all, mine);
  return context_.device.download(all);
}

Head::Record Head::forward(const Tensor& hidden, const Targets& targets) const {
  Device& device = context_.device;
  const int64_t count = std::ssize(targets.labels);
  Record record{.sources = gather(hidden, targets.sources),
                .labels = device.upload(view_of(table_.local_rows(targets.labels))),
                .last_logits = chunk_buffer(DType::kFp32, count)};
  const Buffer statistics = device.empty(DType::kFp32, count, kStatistics);
  for (const Range chunk : chunks(count)) {
    const Tensor logits = chunk_view(record.last_logits, chunk);
    compute_logits(logits, record.sources.slice_rows(chunk));
    device.run(op::LogitStatistics{statistics.slice_rows(chunk), logits, record.labels.slice_cols(chunk), soft_cap_});
  }

  const std::vector<float> all = gather_from_group(statistics);
  for (int64_t target = 0; target < count; ++target) {
    const auto of = [&](int rank, Statistic which) -> double {
      return all[(rank * count + target) * kStatistics + which];
    };
    double largest = -std::numeric_limits<double>::infinity();
    for (int rank = 0; rank < context_.tensor.size(); ++rank) largest = std::max(largest, of(rank, kLargest));
    double sum = 0;
    double label_logit = 0;
    for (int rank = 0; rank < context_.tensor.size(); ++rank) {
      sum += of(rank, kSumOfExponentials) * std::exp(of(rank, kLargest) - largest);
      label_logit += of(rank, kLabelLogit);
    }
    record.log_sum_exp.push_back(static_cast<float>(largest + std::log(sum)));
    record.logprobs.push_back(static_cast<float>(label_logit - largest - std::log(sum)));
  }
  return record;
}

Buffer Head::backward(Record record, int64_t tokens, const Targets& targets,
                      std::span<const float> logprob_gradients) const {
  Device& device = context_.device;
  const int64_t count = record.sources.rows;
  const Buffer weights = device.upload(view_of(logprob_gradients));
  const Buffer log_sum_exp = device.upload(view_of(record.log_sum_exp));
  const Buffer source_gradients = device.activations(count, record.sources.cols);
  const bool in_place = device.compute_type() == DType::kFp32;
  const Buffer rounded = chunk_buffer(device.compute_type(), in_place ? 0 : count);

  std::vector<Range> last_first = chunks(count);
  std::ranges::reverse(last_first);
  for (const Range chunk : last_first) {
    const Tensor logits = chunk_view(record.last_logits, chunk);
    const Tensor sources = record.sources.slice_rows(chunk);
    if (chunk.end != count) compute_logits(logits, sources);
    const Tensor gradient = in_place ? logits : chunk_view(rounded, chunk);
    device.run(op::LogitGradient{gradient, logits, record.labels.slice_cols(chunk), log_sum_exp.slice_cols(chunk),
                                 weights.slice_cols(chunk), soft_cap_});
    multiply_back(device, source_gradients.slice_rows(chunk), gradient, table_.weight);
    add_gradients(device, table_.weight, bias_, sources, gradient);
  }
  context_.tensor.device().all_reduce(source_gradients);

  Buffer hidden_gradient = device.zeros(device.compute_type(), tokens, record.sources.cols);
  RowScatter(device, targets.sources).add(hidden_gradient, source_gradients);
  return hidden_gradient;
}

Buffer Head::logits(const Tensor& hidden, std::span<const int32_t> sources) const {
  Buffer out = context_.device.empty(DType::kFp32, std::ssize(sources), table_.share.size());
  compute_logits(out, gather(hidden, sources));
  return out;
}

std::vector<float> Head::whole_logits(const Tensor& hidden, std::span<const int32_t> sources) const {
  const int64_t count = std::ssize(sources);
  const int64_t widest = context_.share_of(table_.size, 0).size();
  const Buffer mine = context_.device.zeros(DType::kFp32, count, widest);
  compute_logits(chunk_view(mine, {0, count}), gather(hidden, sources));
  const std::vector<float> all = gather_from_group(mine);

  std::vector<float> logits(count * table_.size);
  for (int rank = 0; rank < context_.tensor.size(); ++rank) {
    const Range share = context_.share_of(table_.size, rank);
    for (int64_t row = 0; row < count; ++row) {
      std::copy_n(all.begin() + (rank * count + row) * widest, share.size(),
                  logits.begin() + row * table_.size + share.begin);
    }
  }
  if (soft_cap_ > 0) {
    for (float& logit : logits) logit = soft_cap_ * std::tanh(logit / soft_cap_);
  }
  return logits;
}

}  // namespace preftune
