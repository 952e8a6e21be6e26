#include "params/placement.h"

namespace preftune::params {
namespace {

// The box of these output features.
Box outputs_box(const TensorInfo& tensor, Range outputs) {
  return tensor.shape.size() == 1 ? Box{{0, 1}, outputs} : Box{outputs, {0, tensor.cols()}};
}

}  // namespace

std::vector<TensorInfo> Placement::tensors() const {
  std::vector<TensorInfo> result;
  for (const Slice& slice : slices) {
    if (result.empty() || result.back() != slice.tensor) result.push_back(slice.tensor);
  }
  return result;
}

Placement replicate(const TensorInfo& tensor, int tensor_rank, Gradient gradient) {
  const Box whole{{0, tensor.rows()}, {0, tensor.cols()}};
  return {tensor.rows(), tensor.cols(), {{tensor, whole, whole, tensor_rank == 0, gradient == Gradient::kPartial}}};
}

Placement split_outputs(const TensorInfo& tensor, const OutputShard& share) {
  const Box all = outputs_box(tensor, share.held);
  Placement placement{all.rows.size(), all.cols.size()};
  const auto add = [&](Range outputs, bool owned) {
    placement.slices.push_back({tensor, outputs_box(tensor, outputs),
                                outputs_box(tensor, outputs.shifted(-share.held.begin)), owned, share.overlapping});
  };
  const int64_t first_owned = share.held.begin + share.borrowed;
  if (share.borrowed > 0) add({share.held.begin, first_owned}, false);
  add({first_owned, share.held.end}, true);
  return placement;
}

Placement split_inputs(const TensorInfo& tensor, Range columns) {
  const Range rows{0, tensor.rows()};
  return {rows.size(), columns.size(), {{tensor, {rows, columns}, {rows, {0, columns.size()}}}}};
}

Placement fuse(std::vector<Placement> parts) {
  if (parts.size() == 1) return std::move(parts.front());
  const bool vectors = parts.front().is_vector();
  Placement fused{vectors ? 1 : 0, vectors ? 0 : parts.front().cols};
  int64_t& outputs = vectors ? fused.cols : fused.rows;
  fused.slices.reserve(parts.size() * parts.front().slices.size());
  for (Placement& part : parts) {
    for (Slice& slice : part.slices) {
      Range& local = vectors ? slice.local.cols : slice.local.rows;
      local = local.shifted(outputs);
      fused.slices.push_back(std::move(slice));
    }
    outputs += vectors ? part.cols : part.rows;
  }
  return fused;
}

Placement stack(std::vector<Placement> experts, Range held) {
  for (int64_t i = 0; i < std::ssize(experts); ++i) {
    if (held.contains(i)) continue;
    (experts[i].is_vector() ? experts[i].cols : experts[i].rows) = 0;
    for (Slice& slice : experts[i].slices) slice.global = slice.local = {};
  }
  Placement stacked = fuse(std::move(experts));
  stacked.stacked = true;
  return stacked;
}

std::vector<Slice> slices_within(const Placement& placement, Range elements) {
  std::vector<Slice> parts;
  const int64_t cols = placement.cols;
  // The end of a row, whole rows, and the start of a row.
  for (elements = intersect(elements, {0, placement.rows * cols}); !elements.empty();) {
    const int64_t row = elements.begin / cols;
    const int64_t col = elements.begin % cols;
    const Box box = col == 0 && elements.size() >= cols
                        ? Box{{row, elements.end / cols}, {0, cols}}
                        : Box{{row, row + 1}, {col, std::min(cols, col + elements.size())}};
    elements.begin += box.size();
    for (const Slice& slice : placement.slices) {
      const Box local{intersect(slice.local.rows, box.rows), intersect(slice.local.cols, box.cols)};
      if (local.size() == 0) continue;
      Slice& part = parts.emplace_back(slice);
      part.local = local;
      part.global = {local.rows.shifted(slice.global.rows.begin - slice.local.rows.begin),
                     local.cols.shifted(slice.global.cols.begin - slice.local.cols.begin)};
    }
  }
  return parts;
}

}  // namespace preftune::params
