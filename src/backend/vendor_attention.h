// A vendor's kernels for op::AttentionForward and op::AttentionBackward, to which a back end may hand whole passes.
// They need a plan for each shape and each bucket of lengths, and plans are made only on trial. So nothing runs there
// that has not been checked, and all else keeps the back end's own kernels.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string>

namespace preftune::inline backend {

class VendorAttention {
 public:
  enum class Use : uint8_t { kOff, kOnTrial, kOn };

  // The most that it takes of the device, beside the pool.
  static constexpr int64_t kMostWorkspaceBytes = int64_t{2} << 30;

  // A text of so many tokens takes the plan for this length.
  static int64_t bucket_of(int64_t tokens) {
    return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(tokens, 256)));
  }

  virtual ~VendorAttention() = default;

  virtual std::string name() const = 0;  // With its version.
  virtual void set_use(Use use) = 0;     // It starts as kOff.
  // Drops all plans and their memory, and turns it off.
  virtual void reset() = 0;

  virtual int64_t passes() const = 0;       // That it has run.
  virtual std::string refusal() const = 0;  // Why the last pass that it left on trial did not suit it.
};

}  // namespace preftune::inline backend
