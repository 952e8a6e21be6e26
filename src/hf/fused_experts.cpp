#include "hf/fused_experts.h"

#include <fmt/format.h>

#include <algorithm>

namespace preftune::hf {
namespace {

// Where a matrix's outputs and inputs lie in memory, in elements.
struct Steps {
  int64_t output;
  int64_t input;
};

// to[i, j] = from[places[i] * steps.output + j * steps.input], in strips whose lines stay in the cache.
template <class Bits>
void gather_outputs(Bits* to, const Bits* from, const std::vector<int64_t>& places, int64_t inputs, Steps steps) {
  const int64_t width = steps.input == 1 ? inputs : 64;
  for (int64_t first = 0; first < inputs; first += width) {
    const int64_t end = std::min(inputs, first + width);
    for (int64_t i = 0; i < std::ssize(places); ++i) {
      const Bits* line = from + places[i] * steps.output;
      for (int64_t j = first; j < end; ++j) to[i * inputs + j] = line[j * steps.input];
    }
  }
}

}  // namespace

void FusedPart::read(const Box& box, const Tensor& to) const {
  // A bias is laid out as a transposed matrix with one input is.
  const bool is_bias = fused->shape.size() == 2;
  const bool outputs_across = is_bias || transposed;
  const Range outputs = (is_bias ? box.cols : box.rows).shifted(first_output);
  const Range inputs = is_bias ? box.rows : box.cols;
  const TensorInfo all{"the fused experts", fused->shape};
  const int64_t expert_rows = all.rows() / fused->shape[0];
  if (!transposed && !interleaved)
    return fused->read(
        all, is_bias ? Box{{expert, expert + 1}, outputs} : Box{outputs.shifted(expert * expert_rows), inputs}, to);

  std::vector<int64_t> places;
  places.reserve(outputs.size());
  for (int64_t output = outputs.begin; output < outputs.end; ++output)
    places.push_back(stored_output(output, outputs_across ? all.cols() : expert_rows, interleaved));
  const Range span{std::ranges::min(places), std::ranges::max(places) + 1};
  for (int64_t& place : places) place -= span.begin;
  const Box stored = outputs_across ? Box{inputs.shifted(expert * expert_rows), span}
                                    : Box{span.shifted(expert * expert_rows), inputs};
  std::vector<std::byte> bytes(stored.size() * size_of(to.dtype));
  const Tensor held = Tensor::dense(bytes.data(), to.dtype, stored.rows.size(), stored.cols.size());
  fused->read(all, stored, held);
  const Steps steps = outputs_across ? Steps{1, held.cols} : Steps{held.cols, 1};
  if (to.dtype == DType::kFp32) return gather_outputs(to.row<float>(), held.row<float>(), places, inputs.size(), steps);
  gather_outputs(to.row<uint16_t>(), held.row<uint16_t>(), places, inputs.size(), steps);
}

std::map<std::string, StoredTensor> unpack_fused_experts(const FusedExperts& layout, const std::string& prefix,
                                                         const StoredTensor& tensor, bool is_bias) {
  if (tensor.shape.size() != (is_bias ? 2 : 3) || tensor.elements == 0 || !tensor.strides.empty() || !tensor.dtype)
    return {};
  const bool transposed = layout.transposed && !is_bias && !tensor.mxfp4_scales;
  const int64_t all_outputs = tensor.shape[transposed ? 2 : 1];
  const int64_t parts = std::ssize(layout.parts);
  if (all_outputs % parts != 0 || (layout.interleaved && all_outputs % 2 != 0)) return {};

  StoredTensor one = tensor;
  one.shape = {all_outputs / parts};
  if (!is_bias) one.shape.push_back(tensor.shape[transposed ? 1 : 2]);
  one.elements = tensor.elements / tensor.shape[0] / parts;
  one.bytes = {};
  const auto fused = std::make_shared<const StoredTensor>(tensor);
  std::map<std::string, StoredTensor> tensors;
  for (int64_t expert = 0; expert < tensor.shape[0]; ++expert) {
    for (int64_t part = 0; part < parts; ++part) {
      one.fused_part =
          std::make_shared<FusedPart>(FusedPart{fused, expert, part * one.shape[0], transposed, layout.interleaved});
      tensors.emplace(fmt::format("{}{}.{}.{}", prefix, expert, layout.parts[part], is_bias ? "bias" : "weight"), one);
    }
  }
  return tensors;
}

}  // namespace preftune::hf
