#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "backend/sampling_operations.h"
#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {
namespace {

constexpr double kLowest = -std::numeric_limits<double>::infinity();

// As it counts, or kLowest for a column that is suppressed.
double logit_of(const op::Candidates& candidates, int64_t row, int64_t col) {
  for (int64_t i = 0; i < candidates.suppressed.cols; ++i) {
    if (candidates.suppressed.row<int32_t>(row)[i] == col) return kLowest;
  }
  const double raw = get(candidates.logits, row, col);
  const double cap = candidates.soft_cap;
  return candidates.scale * (cap > 0 ? cap * std::tanh(raw / cap) : raw);
}

}  // namespace

void PlainBackend::run(const op::SampleLogits& op) {
  using enum op::SampleLogits::Column;
  for (int64_t row = 0; row < op.out.rows; ++row) {
    double best = kLowest;
    set(op.out, row, kLogit, kLowest);
    set(op.out, row, kToken, -1);
    set(op.out, row, kNotFinite, 0);
    for (int64_t col = 0; col < op.candidates.logits.cols; ++col) {
      if (!std::isfinite(get(op.candidates.logits, row, col))) set(op.out, row, kNotFinite, 1);
      const double logit = logit_of(op.candidates, row, col);
      if (!op.thresholds.empty() && logit < get(op.thresholds, 0, row)) continue;
      const auto token = static_cast<uint32_t>(op.first_token + col);
      double score = logit;
      if (!op.keys.empty()) {
        const double uniform = op::noise_uniform(op.keys.row<uint32_t>(row)[0], op.keys.row<uint32_t>(row)[1], token);
        score -= std::log(-std::log(1 - uniform));
      }
      if (score <= best) continue;
      best = score;
      set(op.out, row, kLogit, logit);
      set(op.out, row, kToken, token);
    }
    set(op.out, row, kScore, best);
  }
}

void PlainBackend::run(const op::FilterThresholds& op) {
  for (int64_t row = 0; row < op.out.cols; ++row) {
    std::vector<double> kept;
    for (int64_t col = 0; col < op.candidates.logits.cols; ++col) {
      if (const double logit = logit_of(op.candidates, row, col); logit > kLowest) kept.push_back(logit);
    }
    set(op.out, 0, row, -kLowest);
    if (kept.empty()) continue;
    std::ranges::sort(kept, std::greater());
    const double largest = kept.front();
    const auto keep_from = [&](double lowest) { std::erase_if(kept, [&](double logit) { return logit < lowest; }); };
    keep_from(largest - op::Filters::kDeepest);
    if (op.filters.top_k > 0) keep_from(kept[std::min(op.filters.top_k, std::ssize(kept)) - 1]);
    std::vector<double> masses;
    masses.reserve(kept.size());
    for (const double logit : kept) masses.push_back((masses.empty() ? 0 : masses.back()) + std::exp(logit - largest));
    if (op.filters.top_p < 1)
      keep_from(kept[std::ranges::lower_bound(masses, op.filters.top_p * masses.back()) - masses.begin()]);
    keep_from(largest - op.filters.depth);
    set(op.out, 0, row, kept.back());
  }
}

void PlainBackend::run(const op::PenalizeRepeats& op) {
  constexpr int kBits = op::PenalizeRepeats::kBitsInWord;
  for (int64_t row = 0; row < op.out.rows; ++row) {
    for (int64_t col = 0; col < op.out.cols; ++col) {
      const double logit = logit_of({.logits = op.logits, .soft_cap = op.soft_cap}, row, col);
      const bool seen = (op.seen.row<uint32_t>(row)[col / kBits] >> col % kBits & 1U) != 0;
      set(op.out, row, col, !seen ? logit : logit < 0 ? logit * op.penalty : logit / op.penalty);
    }
  }
}

}  // namespace preftune::cases
