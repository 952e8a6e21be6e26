#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "base/error.h"

namespace preftune::generate {
namespace {

// What a rank reports of a row: op::SampleLogits's columns, then op::LogitStatistics'.
constexpr int64_t kLargest = op::SampleLogits::kColumns;
constexpr int64_t kSumOfExponentials = kLargest + 1;
constexpr int64_t kReportColumns = kLargest + 4;
constexpr int64_t kWholeRowsAtOnce = 128;

}  // namespace

std::vector<SampledToken> Sampler::sample(const Tensor& logits, std::span<const Draw> draws) const {
  const SamplingSettings& sampling = settings_.sampling;
  const Buffer suppressed = suppressed_columns(draws, share_);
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
      thresholds = filter_thresholds(candidates, draws);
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

Buffer Sampler::suppressed_columns(std::span<const Draw> draws, Range tokens) const {
  if (settings_.min_new_tokens == 0) return {};
  std::vector<int32_t> columns;
  for (const Draw& draw : draws) {
    for (const int32_t token : settings_.end_tokens) {
      columns.push_back(!draw.may_end && tokens.contains(token) ? static_cast<int32_t>(token - tokens.begin) : -1);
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
    if (token < 0) throw InputError("every token ends a completion, so min_new_tokens cannot be met. Set it to 0.");
    winners.push_back({token, of(best, op::SampleLogits::kLogit), largest + std::log(sum)});
  }
  return winners;
}

// In a tensor group each rank searches whole rows, so the thresholds do not depend on the layout.
Buffer Sampler::filter_thresholds(const op::Candidates& candidates, std::span<const Draw> draws) const {
  const SamplingSettings& sampling = settings_.sampling;
  op::Filters filters{sampling.top_k, static_cast<float>(sampling.top_p)};
  if (sampling.min_p > 0) filters.depth = static_cast<float>(-std::log(sampling.min_p));
  Buffer thresholds = device_.empty(DType::kFp32, 1, candidates.logits.rows);
  if (tensor_.size() == 1) {
    device_.run(op::FilterThresholds{thresholds, candidates, filters});
    return thresholds;
  }
  for (Range rows; rows.end < thresholds.cols;) {
    rows = {rows.end, std::min(thresholds.cols, rows.end + kWholeRowsAtOnce)};
    const Buffer whole = device_.zeros(DType::kFp32, rows.size(), vocabulary_);
    device_.run(op::Copy{whole.slice_cols(share_), candidates.logits.slice_rows(rows)});
    tensor_.device().all_reduce(whole);
    const Buffer suppressed = suppressed_columns(draws.subspan(rows.begin, rows.size()), {0, vocabulary_});
    device_.run(op::FilterThresholds{
        thresholds.slice_cols(rows), {whole, suppressed, candidates.soft_cap, candidates.scale}, filters});
  }
  return thresholds;
}

std::vector<float> Sampler::gather(const Tensor& mine) const {
  if (tensor_.size() == 1) return device_.download(mine);
  const Buffer all = device_.empty(DType::kFp32, tensor_.size(), mine.size());
  tensor_.device().all_gather(all, mine);
  return device_.download(all);
}

}  // namespace preftune::generate
