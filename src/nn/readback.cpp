#include "nn/readback.h"

#include <utility>

namespace preftune::nn {

void Readback::finish() {
  const std::vector<Result> results = std::exchange(asked_, {});
  if (results.size() <= 1) {
    for (const Result& result : results) *result.to = device_.download(result.values);
    return;
  }
  int64_t size = 0;
  for (const Result& result : results) size += result.values.size();
  const Buffer joined = device_.empty(DType::kFp32, 1, size);
  for (Range place; const Result& result : results) {
    place = {place.end, place.end + result.values.size()};
    device_.run(op::Copy{joined.slice_cols(place), result.values.flat()});
  }
  const std::vector<float> all = device_.download(joined);
  for (auto next = all.begin(); const Result& result : results) {
    result.to->assign(next, next + result.values.size());
    next += result.values.size();
  }
}

}  // namespace preftune::nn
