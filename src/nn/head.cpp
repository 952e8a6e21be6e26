#include "nn/head.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/shape_backend.h"
#include "nn/matmul.h"
#include "nn/row_scatter.h"

namespace preftune::nn {
std::vector<Range> logit_chunks(int64_t targets, int64_t chunk) {
  std::vector<Range> result;
  for (int64_t end = targets; end > 0; end -= chunk) result.push_back({std::max<int64_t>(0, end - chunk), end});
  std::ranges::reverse(result);
  return result;
}

Softmax::Softmax(std::span<const float> statistics, int ranks, int64_t row) {
  using enum op::LogitStatistics::Column;
  const int64_t of_rank = std::ssize(statistics) / ranks;
  const auto of = [&](int rank, op::LogitStatistics::Column which) -> double {
    return statistics[rank * of_rank + row * kColumns + which];
  };
  double largest = -std::numeric_limits<double>::infinity();
  for (int rank = 0; rank < ranks; ++rank) largest = std::max(largest, of(rank, kLargest));
  double sum = 0;
  double weighted = 0;
  double label_logit = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    label_logit += of(rank, kLabelLogit);
    const double below = of(rank, kLargest) - largest;
    if (std::isinf(below)) continue;  // An empty share.
    sum += of(rank, kSumOfExponentials) * std::exp(below);
    weighted += (of(rank, kWeightedLogits) + below * of(rank, kSumOfExponentials)) * std::exp(below);
  }
  entropy = static_cast<float>(std::log(sum) - weighted / sum);
  log_sum_exp = static_cast<float>(largest + std::log(sum));
  label_logprob = static_cast<float>(label_logit - largest - std::log(sum));
  label_is_likeliest = label_logit >= largest;
}

Head::Head(const LayerContext& context, const VocabularyTable& table, const std::string& name,
           const spec::HeadSpec& spec)
    : context_(context), table_(table), soft_cap_(spec.soft_cap), input_scale_(spec.scale) {
  if (spec.bias)
    bias_ = &context.parameters.declare(params::split_outputs({name + ".bias", {table.size}}, {table.share}),
                                        table.weight.role);
}

void Head::compute_logits(const Tensor& logits, const Tensor& sources) const {
  linear_forward(context_.device, logits, sources, table_.weight);
  if (bias_ != nullptr) context_.device.run(op::AddBias{unpadded(logits), bias_->value});
}

void Head::backward_from_logits(const Tensor& sources, const Tensor& gradient) const {
  Device& device = context_.device;
  linear_wgrad(device, table_.weight, nullptr, sources, gradient);
  if (bias_ != nullptr && bias_->role == params::Role::kTrained)
    device.run(op::SumRows{bias_->gradient, unpadded(gradient)});
  linear_dgrad(device, sources, gradient, table_.weight);
}

Buffer Head::gather_from_group(const Tensor& mine) const {
  Buffer all = context_.device.empty(DType::kFp32, context_.tensor.size(), mine.size());
  context_.tensor.device().all_gather(all, mine);
  return all;
}

Head::Saved Head::forward(const Tensor& hidden, const data::Targets& targets, int64_t chunk, Readback& readback,
                          float temperature) const {
  using enum op::LogitStatistics::Column;
  Device& device = context_.device;
  const int64_t count = std::ssize(targets.labels);
  Saved saved{.scale = 1 / temperature,
              .sources = gather_rows(context_.device, hidden, targets.sources, input_scale_),
              .labels = device.upload(view_of(table_.local_rows(targets.labels))),
              .last_logits = device.empty(DType::kFp32, std::min(count, chunk), table_.padded_share())};
  const Buffer statistics = device.empty(DType::kFp32, count, kColumns);
  for (const Range some : logit_chunks(count, chunk)) {
    const Tensor logits = saved.last_logits.slice_rows({0, some.size()});
    compute_logits(logits, saved.sources.slice_rows(some));
    device.run(op::LogitStatistics{statistics.slice_rows(some), unpadded(logits), saved.labels.slice_cols(some),
                                   soft_cap_, saved.scale});
  }

  std::vector<float> all;
  readback.ask(gather_from_group(statistics), all);
  readback.finish();
  for (std::vector<float>* list : {&saved.entropies, &saved.correct, &saved.log_sum_exp, &saved.logprobs})
    list->resize(count);
  if (!has_values(device.backend())) return saved;
  for (int64_t target = 0; target < count; ++target) {
    const Softmax softmax(all, context_.tensor.size(), target);
    saved.entropies[target] = softmax.entropy;
    saved.correct[target] = softmax.label_is_likeliest ? 1 : 0;
    saved.log_sum_exp[target] = softmax.log_sum_exp;
    saved.logprobs[target] = softmax.label_logprob;
  }
  return saved;
}

void Head::backward(Saved saved, const data::Targets& targets, std::span<const float> logprob_gradients,
                    const Tensor& hidden_gradient) const {
  Device& device = context_.device;
  const int64_t count = saved.sources.rows;
  const Buffer weights = device.upload(view_of(logprob_gradients));
  const Buffer log_sum_exp = device.upload(view_of(saved.log_sum_exp));

  const bool in_place = device.compute_type() == DType::kFp32;
  const Buffer rounded = device.activations(in_place ? 0 : saved.last_logits.rows, saved.last_logits.cols);
  // The padding's gradient must be zero. In place it is already, because the padding's logits are.
  if (!in_place) device.run(op::Zero{rounded.slice_cols({table_.share.size(), rounded.cols})});

  std::vector<Range> last_first = logit_chunks(count, saved.last_logits.rows);
  std::ranges::reverse(last_first);
  for (const Range chunk : last_first) {
    const Tensor logits = saved.last_logits.slice_rows({0, chunk.size()});
    const Tensor sources = saved.sources.slice_rows(chunk);
    if (chunk.end != count) compute_logits(logits, sources);
    const Tensor gradient = in_place ? logits : rounded.slice_rows({0, chunk.size()});
    device.run(op::LogitGradient{unpadded(gradient), unpadded(logits), saved.labels.slice_cols(chunk),
                                 log_sum_exp.slice_cols(chunk), weights.slice_cols(chunk), soft_cap_, saved.scale});
    backward_from_logits(sources, gradient);
  }
  RowScatter(device, targets.sources).add(hidden_gradient, saved.sources, input_scale_);
}

Buffer Head::logits(const Tensor& hidden, std::span<const int32_t> sources) const {
  Buffer out = context_.device.empty(DType::kFp32, std::ssize(sources), table_.padded_share());
  compute_logits(out, gather_rows(context_.device, hidden, sources, input_scale_));
  return out;
}

}  // namespace preftune::nn
