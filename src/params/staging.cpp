#include "params/staging.h"

#include <algorithm>

namespace preftune::params {
namespace {

constexpr int64_t kStagedValues = int64_t{1} << 22;

}  // namespace

std::vector<Range> staging_runs(Range rows, int64_t cols) {
  const int64_t most = std::max<int64_t>(1, kStagedValues / std::max<int64_t>(1, cols));
  std::vector<Range> runs;
  do {
    runs.push_back({rows.begin, std::min(rows.end, rows.begin + most)});
    rows.begin = runs.back().end;
  } while (!rows.empty());
  return runs;
}

void load_box(Device& device, const Tensor& to, TensorSource& source, const TensorInfo& tensor, const Box& box) {
  std::vector<std::byte> staging;
  for (const Range rows : staging_runs(box.rows, box.cols.size())) {
    const Tensor target = to.slice_rows(rows.shifted(-box.rows.begin));
    staging.resize(target.bytes());
    const Tensor host = Tensor::dense(staging.data(), target.dtype, target.rows, target.cols);
    source.read(tensor, {rows, box.cols}, host);
    device.backend().upload(target, host);
  }
}

}  // namespace preftune::params
