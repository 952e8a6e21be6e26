// Gathering rows by an index, and its reverse. For that the index is grouped on the host, so that the device can add
// without atomics, in the same order every time.
#pragma once

#include <span>

#include "backend/device.h"

namespace preftune::nn {

// out[i] = scale * in[index[i]]
Buffer gather_rows(Device& device, const Tensor& in, std::span<const int32_t> index, float scale = 1);

class RowScatter {
 public:
  RowScatter(Device& device, std::span<const int32_t> index);

  // out[index[i]] += scale * in[i], wherever the index is not negative.
  void add(const Tensor& out, const Tensor& in, float scale = 1) const {
    device_.run(op::ScatterAddRows{out, in, targets_, offsets_, sources_, scale});
  }
  // The same with = for +=.
  void write(const Tensor& out, const Tensor& in) const {
    device_.run(op::ScatterAddRows{out, in, targets_, offsets_, sources_, 1, /*accumulate=*/false});
  }

 private:
  Device& device_;
  Buffer memory_;  // For the three below. Its size does not depend on the index's values.
  Tensor targets_;
  Tensor offsets_;
  Tensor sources_;
};

}  // namespace preftune::nn
