#include "hf/fused_lora.h"

#include <fmt/format.h>

#include "hf/adapter.h"

namespace preftune::hf {

void FactorView::read(const std::vector<float>& values, const Box& box, const Tensor& to) const {
  std::vector<float> line(box.cols.size());
  for (int64_t row = box.rows.begin; row < box.rows.end; ++row) {
    const int64_t first = stored_output(rows.begin + row, interleaved, interleaved > 0) * stored.cols() + first_col;
    for (int64_t col = box.cols.begin; col < box.cols.end; ++col)
      line[col - box.cols.begin] = row < rows.size() && col < cols ? scale * values[first + col * col_step] : 0;
    convert_on_host(to.slice_rows(Range{0, 1}.shifted(row - box.rows.begin)), view_of(line));
  }
}

std::map<std::string, FactorView> unpack_fused_lora(const std::string& prefix, const FusedExperts& layout,
                                                    const TensorInfo& a, const TensorInfo& b, int64_t rank,
                                                    float scale) {
  const std::vector<std::string>& parts = layout.parts;
  if (a.shape.size() != 2 || b.shape.size() != 2 || a.cols() == 0 || b.rows() == 0 || a.rows() != b.cols() ||
      a.rows() % rank != 0 || b.rows() % std::ssize(parts) != 0 || (layout.interleaved && b.rows() % 2 != 0)) {
    return {};
  }
  const int64_t experts = a.rows() / rank;
  const int64_t outputs = b.rows() / std::ssize(parts);
  std::map<std::string, FactorView> factors;
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (Range rows{0, outputs}; const std::string& part : parts) {
      const std::string module = fmt::format("{}{}.{}", prefix, expert, part);
      factors[module + std::string(kLoraASuffix)] = {a, {rank, a.cols()}, Range{0, rank}.shifted(expert * rank), 0,
                                                     1, a.cols()};
      factors[module + std::string(kLoraBSuffix)] = {
          b, {outputs, rank}, rows, expert, experts, rank, scale, layout.interleaved ? b.rows() : 0};
      rows = rows.shifted(outputs);
    }
  }
  return factors;
}

}  // namespace preftune::hf
