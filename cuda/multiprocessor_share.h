// How products and background collectives share a GPU. A product that fills every multiprocessor in one wave takes two
// while NCCL holds a few. So NCCL is held to a few, and cuBLASLt plans for the rest while a collective may be running.
// "May" follows the order of the host's calls, and never their timing, so a run repeats its algorithms.
#pragma once

#include <algorithm>
#include <set>

#include "backend/operations.h"

namespace preftune::cuda {

class MultiprocessorShare {
 public:
  // `users_limit` is NCCL_MAX_CTAS, which outranks ours, or 0.
  MultiprocessorShare(int all, int capability, int users_limit) : all_(all) {
    // A block of NCCL's moves about 20 GB/s. Only these kinds of GPU have NVLink to fill.
    const int wanted = capability == 80 || capability == 90 || capability / 10 == 10 ? 12 : 4;
    for_nccl_ = users_limit > 0 ? users_limit : std::clamp(all / 8, 1, wanted);
  }

  int for_nccl() const { return for_nccl_; }

  void connected() { has_groups_ = true; }
  void started(const void* group) { running_.insert(group); }
  void finished(const void* group) { running_.erase(group); }
  void expect_gathered_weights() { gathers_weights_ = true; }

  // As Multiplier takes it. A forward product never depends on the moment, so that a recomputation repeats its bits.
  int for_product(const op::Matmul& op) const {
    const bool shares = has_groups_ && (gathers_weights_ || (!op.transpose_b && !running_.empty()));
    return shares ? std::max(1, all_ - for_nccl_) : 0;
  }

 private:
  int all_;
  int for_nccl_;
  bool has_groups_ = false;
  bool gathers_weights_ = false;
  std::set<const void*> running_;
};

}  // namespace preftune::cuda
