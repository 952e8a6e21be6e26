#include "data/stored_rows.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace preftune::data {

Dataset StoredRows::take(std::span<const int64_t> indices) const {
  Dataset dataset;
  if (mismatched) dataset.mismatched = mismatched->take(indices).rows;
  for (const int64_t index : indices) {
    Example& row = dataset.rows.emplace_back(store->row(index));
    if (mismatched) row.mismatched = &dataset.mismatched[dataset.rows.size() - 1];
    if (!is_scored(index)) continue;
    auto score = reference.begin() + index * summary().most_answers;
    for (Completion& completion : row.completions) completion.reference_logprob = *score++;
  }
  return dataset;
}

Dataset StoredRows::take_all() const {
  std::vector<int64_t> indices(size());
  std::iota(indices.begin(), indices.end(), 0);
  return take(indices);
}

bool StoredRows::is_scored(int64_t index) const {
  return !reference.empty() && !std::isnan(reference[index * summary().most_answers]);
}

void StoredRows::keep_scores(int64_t index, const Example& row) {
  reference.resize(size() * summary().most_answers, std::numeric_limits<float>::quiet_NaN());
  auto score = reference.begin() + index * summary().most_answers;
  for (const Completion& completion : row.completions) *score++ = completion.reference_logprob.value();
}

}  // namespace preftune::data
