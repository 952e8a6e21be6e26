#include "layers/row_scatter.h"

#include <algorithm>
#include <vector>

namespace preftune {

Buffer gather_rows(Device& device, const Tensor& in, std::span<const int32_t> index) {
  Buffer out = device.empty(in.dtype, std::ssize(index), in.cols);
  device.run(op::GatherRows{out, in, device.upload(view_of(index))});
  return out;
}

RowScatter::RowScatter(Device& device, std::span<const int32_t> index) : device_(device) {
  std::vector<int32_t> sources;
  for (int32_t i = 0; i < std::ssize(index); ++i) {
    if (index[i] >= 0) sources.push_back(i);
  }
  std::ranges::stable_sort(sources, {}, [&](int32_t source) { return index[source]; });

  std::vector<int32_t> targets;
  std::vector<int32_t> offsets;
  for (int32_t j = 0; j < std::ssize(sources); ++j) {
    if (!targets.empty() && targets.back() == index[sources[j]]) continue;
    targets.push_back(index[sources[j]]);
    offsets.push_back(j);
  }
  offsets.push_back(static_cast<int32_t>(sources.size()));
  targets_ = device.upload(view_of(targets));
  offsets_ = device.upload(view_of(offsets));
  sources_ = device.upload(view_of(sources));
}

}  // namespace preftune
