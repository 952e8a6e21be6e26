#include "tensor/boxes.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <memory>

#include "base/error.h"

namespace preftune::inline tensor {

bool lies_in(const TensorInfo& tensor, const Box& box) {
  return box.rows.empty() || box.cols.empty() || intersect(whole(tensor), box) == box;
}

void require_box(const TensorInfo& tensor, const Box& box, const Tensor& values) {
  require(lies_in(tensor, box), "the box lies inside the tensor");
  require(box.size() == 0 || (values.rows == box.rows.size() && values.cols == box.cols.size()),
          "the values have the box's shape");
}

// The number of boxes over an element is the running sum, along both axes, of +1 and -1 at their corners. So the
// boxes cover the tensor once exactly when their corners cancel the tensor's own.
bool cover_exactly_once(const TensorInfo& tensor, std::span<const Box> boxes) {
  std::map<std::pair<int64_t, int64_t>, int> corners;
  const auto add = [&](const Box& box, int sign) {
    corners[{box.rows.begin, box.cols.begin}] += sign;
    corners[{box.rows.begin, box.cols.end}] -= sign;
    corners[{box.rows.end, box.cols.begin}] -= sign;
    corners[{box.rows.end, box.cols.end}] += sign;
  };
  if (!lies_in(tensor, {})) return false;
  add(whole(tensor), -1);
  for (const Box& box : boxes) {
    if (!lies_in(tensor, box)) return false;
    add(box, 1);
  }
  return std::ranges::all_of(corners, [](const auto& corner) { return corner.second == 0; });
}

void for_each_band(const Box& box, DType dtype, const std::function<void(const Box&, const Tensor&)>& visit) {
  if (box.size() == 0) return;
  const int64_t row_bytes = box.cols.size() * size_of(dtype);
  const int64_t step = std::clamp<int64_t>(kBandBytes / row_bytes, 1, box.rows.size());
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(step * row_bytes);
  for (int64_t row = box.rows.begin; row < box.rows.end; row += step) {
    const Range rows = intersect(box.rows, {row, row + step});
    visit({rows, box.cols}, Tensor::dense(memory.get(), dtype, rows.size(), box.cols.size()));
  }
}

void read_converted(const Box& box, DType stored, const Tensor& to,
                    const std::function<void(const Box&, const Tensor&)>& read_dense) {
  if (box.size() > 0 && to.dtype == stored && to.contiguous()) return read_dense(box, to);
  for_each_band(box, stored, [&](const Box& band, const Tensor& values) {
    read_dense(band, values);
    convert_on_host(to.slice_rows(relative_to(box, band).rows), values);
  });
}

std::optional<int64_t> count_elements(const std::vector<int64_t>& shape) {
  constexpr int64_t kMaxElements = int64_t{1} << 40;
  int64_t elements = 1;  // Leaving out the empty axes, so that one of them does not excuse the others.
  for (const int64_t extent : shape) {
    if (extent < 0 || (extent > 0 && elements > kMaxElements / extent)) return std::nullopt;
    elements *= std::max<int64_t>(extent, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : elements;
}

std::string format_shape(const std::vector<int64_t>& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace preftune::inline tensor
