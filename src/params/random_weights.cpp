#include "params/random_weights.h"

namespace preftune {

void RandomWeights::read(const TensorInfo& tensor, const Box& box, const Tensor& to) {
  const RandomStream random = random_.fork(tensor.name);
  std::vector<float> values(box.cols.size(), tensor.name.ends_with(".bias") ? 0 : norm_weight_);
  for (int64_t row = 0; row < to.rows; ++row) {
    if (tensor.shape.size() == 2) {
      const int64_t first = (box.rows.begin + row) * tensor.cols() + box.cols.begin;
      for (int64_t col = 0; col < to.cols; ++col) values[col] = deviation_ * random.normal(first + col);
    }
    convert_on_host(to.slice_rows({row, row + 1}), view_of(values));
  }
}

}  // namespace preftune
