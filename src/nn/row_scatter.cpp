#include "nn/row_scatter.h"

#include <algorithm>
#include <vector>

#include "backend/shape_backend.h"

namespace preftune::nn {

Buffer gather_rows(Device& device, const Tensor& in, std::span<const int32_t> index, float scale) {
  Buffer out = device.empty(in.dtype, std::ssize(index), in.cols);
  device.run(op::GatherRows{out, in, device.upload(view_of(index)), scale});
  return out;
}

RowScatter::RowScatter(Device& device, std::span<const int32_t> index)
    : device_(device), memory_(device.empty(DType::kInt32, 1, 3 * std::ssize(index) + 1)) {
  if (!has_values(device.backend())) return;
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
  Range used;
  std::vector<int32_t> all;
  for (const auto& [tensor, values] : {std::pair{&targets_, &targets}, {&offsets_, &offsets}, {&sources_, &sources}}) {
    used = {used.end, used.end + std::ssize(*values)};
    *tensor = memory_.slice_cols(used);
    all.insert(all.end(), values->begin(), values->end());
  }
  device.backend().upload(memory_.slice_cols({0, used.end}), view_of(all));
}

}  // namespace preftune::nn
