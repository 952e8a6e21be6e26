// Brings several small results to the host in one download, so that it waits for the device once.
#pragma once

#include <vector>

#include "backend/device.h"

namespace preftune::nn {

class Readback {
 public:
  explicit Readback(Device& device) : device_(device) {}

  // `values` is fp32. `to` must stay where it is until finish().
  void ask(Buffer values, std::vector<float>& to) { asked_.push_back({std::move(values), &to}); }
  void finish();

 private:
  struct Result {
    Buffer values;
    std::vector<float>* to;
  };

  Device& device_;
  std::vector<Result> asked_;
};

}  // namespace preftune::nn
