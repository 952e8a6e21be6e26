// How activations lie on a tensor group between layers: whole on every rank, or, with sequence parallelism, an equal
// share of the tokens on each. Inside a layer, every rank works on all the tokens.
#pragma once

#include "backend/device.h"
#include "parallel/mesh.h"

namespace preftune::nn {

class SequenceParallel {
 public:
  SequenceParallel(Device& device, const parallel::Axis& group, bool divided)
      : device_(&device), group_(&group), parts_(divided ? group.size() : 1) {}

  // The number of tokens must be a multiple of this.
  int parts() const { return parts_; }
  Range mine(int64_t tokens) const { return split(tokens, parts_, parts_ == 1 ? 0 : group_->rank()); }

  // From this rank's rows to all of them.
  Buffer gather(Buffer mine) const {
    if (parts_ == 1) return mine;
    Buffer all = device_->empty(mine.dtype, mine.rows * parts_, mine.cols);
    group_->device().all_gather(all, mine);
    return all;
  }

  // This rank's rows of the group's sum. The caller keeps `partial` until finish(), and reads the result after it.
  Buffer start_sum(Buffer& partial) const {
    if (parts_ == 1) {
      group_->device().start_all_reduce(partial);
      return std::move(partial);
    }
    Buffer mine = device_->empty(partial.dtype, partial.rows / parts_, partial.cols);
    group_->device().start_reduce_scatter(mine, partial);
    return mine;
  }
  void finish() const { group_->device().finish_all(); }

  Buffer sum(Buffer partial) const {
    Buffer mine = start_sum(partial);
    finish();
    return mine;
  }

  // This rank's rows of [tokens, width], of which each rank has other `columns` for all the tokens.
  Buffer join_columns(const Tensor& share, Range columns, int64_t width) const {
    Buffer all = device_->zeros(share.dtype, share.rows, width);
    device_->run(op::Copy{all.slice_cols(columns), share});
    return sum(std::move(all));
  }

 private:
  Device* device_;
  const parallel::Axis* group_;
  int parts_;
};

}  // namespace preftune::nn
