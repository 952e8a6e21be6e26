// The cosines and sines of rotary position embeddings. Layers that rotate alike share a table.
#pragma once

#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "backend/device.h"
#include "spec/layer_spec.h"

namespace preftune::nn {

// [positions, width], as op::Rotary takes it. With spec.query_log_scale it is the queries' table.
std::vector<float> rope_table(const spec::RopeSpec& spec, int64_t positions);

class RopeTables {
 public:
  explicit RopeTables(Device& device) : device_(device) {}

  // The reference stays valid. The table is empty until reserve().
  const Tensor& table_for(const spec::RopeSpec& spec);

  int64_t positions() const { return positions_; }
  void reserve(int64_t positions);

 private:
  Device& device_;
  std::deque<std::pair<spec::RopeSpec, Buffer>> tables_;
  int64_t positions_ = 0;
};

}  // namespace preftune::nn
