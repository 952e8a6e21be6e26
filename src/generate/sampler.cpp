#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "base/error.h"
#include "generate/threshold_search.h"

namespace preftune::generate {
namespace {

// What a rank reports of a row: op::SampleLogits's columns, then op::LogitStatistics'.
constexpr int64_t kLargest = op::SampleLogits::kColumns;
constexpr int64_t kSumOfExponentials = kLargest + 1;
constexpr int64_t kReportColumns = kLargest + 4;

}  // namespace

std::vector<SampledToken> Sampler::sample(const Tensor& logits, std::span<const Draw> draws) const {
  const SamplingSettings& sampling = settings_.sampling;
  const Buffer suppressed = suppressed_columns(draws);
  const bool penalizes = sampling.repetition_penalty != 1;
  const Buffer counted = penalizes ? penalized(logits, draws) : Buffer::borrow(logits);
  const op::Candidates candidates{counted, suppressed, penalizes ? 0 : soft_cap_,
                                  static_cast<float>(1 / sampling.temperature)};
  Buffer keys;
  Buffer thresholds;
  if (!sampling.greedy) {
    std::vector<int32_t> halves;
    for (const Draw& draw : draws) {
      halves.insert(halves.end(), {static_cast<int32_t>(draw.key), static_cast<int32_t>(draw.key >> 32)});
    }
    keys = device_.upload(view_of(halves).reshaped(logits.rows, 2));
    if (sampling.top_k > 0 || sampling.top_p < 1 || sampling.min_p > 0)
      thresholds = filter_thresholds(logits, candidates);
  }
  std::vector<SampledToken> drawn;
  for (const Winner& winner : pick(logits, candidates, keys, thresholds)) {
    const double logit = penalizes ? without_penalty(winner, draws[drawn.size()]) : winner.logit;
    drawn.push_back({winner.token, static_cast<float>(logit - winner.log_partition)});
  }
  return drawn;
}

Buffer Sampler::penalized(const Tensor& logits, std::span<const Draw> draws) const {
  constexpr int kBits = op::PenalizeRepeats::kBitsInWord;
  const int64_t words = ceil_div(share_.size(), kBits);
  std::vector<int32_t> seen(draws.size() * words);
  for (size_t row = 0; row < draws.size(); ++row) {
    for (const int32_t token : draws[row].text | std::views::join) {
      const int64_t column = token - share_.begin;
      if (share_.contains(token)) seen[row * words + column / kBits] |= static_cast<int32_t>(1U << column % kBits);
    }
  }
  Buffer out = device_.empty(DType::kFp32, logits.rows, logits.cols);
  device_.run(op::PenalizeRepeats{out, logits, device_.upload(view_of(seen).reshaped(logits.rows, words)), soft_cap_,
                                  static_cast<float>(settings_.sampling.repetition_penalty)});
  return out;
}

// The penalty keeps a logit's sign, so it can be undone.
double Sampler::without_penalty(const Winner& winner, const Draw& draw) const {
  if (std::ranges::count(draw.text | std::views::join, winner.token) == 0) return winner.logit;
  const double penalty = settings_.sampling.repetition_penalty;
  return winner.logit < 0 ? winner.logit / penalty : winner.logit * penalty;
}

Buffer Sampler::suppressed_columns(std::span<const Draw> draws) const {
  if (settings_.min_new_tokens == 0) return {};
  std::vector<int32_t> columns;
  for (const Draw& draw : draws) {
    for (const int32_t token : settings_.end_tokens) {
      columns.push_back(!draw.may_end && share_.contains(token) ? static_cast<int32_t>(token - share_.begin) : -1);
    }
  }
  return device_.upload(view_of(columns).reshaped(std::ssize(draws), std::ssize(settings_.end_tokens)));
}

std::vector<Sampler::Winner> Sampler::pick(const Tensor& logits, const op::Candidates& candidates, const Tensor& keys,
                                           const Tensor& thresholds) const {
  const int64_t rows = candidates.logits.rows;
  const Buffer report = device_.empty(DType::kFp32, rows, kReportColumns);
  const Buffer no_labels = device_.upload(view_of(std::vector<int32_t>(rows, -1)));
  device_.run(op::SampleLogits{report.slice_cols({0, kLargest}), candidates, keys, thresholds,
                               static_cast<uint32_t>(share_.begin)});
  device_.run(op::LogitStatistics{report.slice_cols({kLargest, kReportColumns}), logits, no_labels, soft_cap_,
                                  candidates.scale});
  const std::vector<float> all = gather(report);

  std::vector<Winner> winners;
  for (int64_t row = 0; row < rows; ++row) {
    const auto of = [&](int rank, int64_t column) { return all[(rank * rows + row) * kReportColumns + column]; };
    int best = 0;  // The first of equals, since the ranks' shares ascend.
    double largest = -std::numeric_limits<double>::infinity();
    for (int rank = 0; rank < tensor_.size(); ++rank) {
      if (of(rank, op::SampleLogits::kNotFinite) > 0) {
        throw Error("the model's logits are not finite. Its weights may be damaged; if not, try precision fp32.");
      }
      if (of(rank, op::SampleLogits::kScore) > of(best, op::SampleLogits::kScore)) best = rank;
      largest = std::max<double>(largest, of(rank, kLargest));
    }
    double sum = 0;
    for (int rank = 0; rank < tensor_.size(); ++rank) {
      sum += of(rank, kSumOfExponentials) * std::exp(of(rank, kLargest) - largest);
    }
    const auto token = static_cast<int32_t>(of(best, op::SampleLogits::kToken));
    if (token < 0) throw InputError("every token ends an answer, so min_new_tokens cannot be met. Set it to 0.");
    winners.push_back({token, of(best, op::SampleLogits::kLogit), largest + std::log(sum)});
  }
  return winners;
}

Buffer Sampler::filter_thresholds(const Tensor& logits, const op::Candidates& candidates) const {
  std::vector<float> largest;
  for (const Winner& winner : pick(logits, candidates, {}, {})) largest.push_back(winner.logit);
  const Buffer shifts = device_.upload(view_of(largest));
  const int64_t rows = candidates.logits.rows;
  const auto histogram = [&](std::span<const float> edges) {
    const Buffer on_device = device_.upload(view_of(edges).reshaped(rows, op::LogitHistogram::kThresholds));
    const Buffer mine = device_.empty(DType::kFp32, rows, 2 * on_device.cols);
    const Range counts{0, on_device.cols};
    device_.run(op::LogitHistogram{mine.slice_cols(counts), mine.slice_cols(counts.shifted(counts.size())), candidates,
                                   on_device, shifts});
    const std::vector<float> all = gather(mine);
    std::vector<double> sums(mine.size());
    for (size_t i = 0; i < all.size(); ++i) sums[i % sums.size()] += all[i];
    return sums;
  };
  const SamplingSettings& sampling = settings_.sampling;
  std::vector<float> thresholds = sampling.top_k > 0 || sampling.top_p < 1
                                      ? find_thresholds(largest, sampling, histogram)
                                      : std::vector(largest.size(), std::numeric_limits<float>::lowest());
  // A ratio of probabilities is a difference of logits, so min_p needs no search.
  for (size_t row = 0; sampling.min_p > 0 && row < thresholds.size(); ++row)
    thresholds[row] = std::max(thresholds[row], static_cast<float>(largest[row] + std::log(sampling.min_p)));
  return device_.upload(view_of(thresholds));
}

std::vector<float> Sampler::gather(const Tensor& mine) const {
  if (tensor_.size() == 1) return device_.download(mine);
  const Buffer all = device_.empty(DType::kFp32, tensor_.size(), mine.size());
  tensor_.device().all_gather(all, mine);
  return device_.download(all);
}

}  // namespace preftune::generate
