// Tries a vendor's attention at each of a job's shapes and each bucket of lengths, against the back end's own kernels,
// which the start-up check has compared with float64.
#pragma once

#include <compare>
#include <cstdint>
#include <set>
#include <string>

#include "backend/any_operation.h"
#include "backend/backend.h"
#include "backend/vendor_attention.h"

namespace preftune::cases {

class VendorTrials {
 public:
  // All of a pass that a plan may depend on, but for its lengths.
  struct Pass {
    bool backward;
    DType dtype;
    int64_t q_cols;
    int64_t k_cols;
    int head_size;
    int group_size;
    int head_offset;
    float scale;
    float soft_cap;
    int window;
    int64_t q_stride;
    int64_t out_stride;
    int64_t q_gradient_stride = 0;
    int64_t out_gradient_stride = 0;

    auto operator<=>(const Pass&) const = default;
  };

  struct Outcome {
    int64_t passed = 0;
    int64_t refused = 0;  // These keep the back end's own kernels.
    std::string refusal;  // The first.
    std::string fault;    // If there is one, the trials have stopped, and the vendor must not be used.
  };

  // Reads only the operation's shapes.
  void add(const Operation& operation);
  bool empty() const { return passes_.empty(); }

  // For texts of up to so many tokens. It leaves the vendor off, with the plans that it has made.
  Outcome run(Backend& backend, VendorAttention& vendor, int64_t longest_text) const;

 private:
  std::set<Pass> passes_;
};

}  // namespace preftune::cases
