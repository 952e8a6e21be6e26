// Context parallelism, by DeepSpeed-Ulysses' all-to-all. Each rank of a context group has an equal run of a pass's
// tokens. Only a mixer needs other tokens, so it exchanges its rank's tokens of all heads for all tokens of some heads,
// and back. In a pass that is not divided both are the same tensor, and nothing is copied.
#pragma once

#include <functional>
#include <vector>

#include "backend/device.h"
#include "parallel/mesh.h"

namespace preftune::nn {

class ContextParallel {
 public:
  // The columns that a member's heads read. Each run starts no earlier than the same run of the member before, and may
  // overlap it, as where two members need one key-value head.
  using Columns = std::function<std::vector<Range>(int member)>;

  ContextParallel() = default;
  ContextParallel(Device& device, const parallel::Axis& group) : device_(&device), group_(&group) {}

  // The number of tokens must be a multiple of this.
  int parts() const { return group_ == nullptr ? 1 : group_->size(); }
  int rank() const { return group_ == nullptr ? 0 : group_->rank(); }
  bool is_divided() const { return parts() > 1; }
  Range mine(int64_t tokens) const { return split(tokens, parts(), rank()); }

  // From [this rank's tokens, n] to [all tokens, this rank's columns, side by side].
  Buffer to_heads(const Tensor& of_tokens, const Columns& columns) const;
  // Room for that, from which to_tokens() fills `of_tokens`.
  Buffer room_for_heads(const Tensor& of_tokens, const Columns& columns) const;
  // The reverse of to_heads(). A column that several members have gets their sum.
  void to_tokens(const Tensor& of_tokens, const Tensor& of_heads, const Columns& columns) const;

  void all_reduce(const Tensor& values) const {
    if (is_divided()) group_->device().all_reduce(values);
  }

 private:
  struct Parts;

  Parts parts_of(const Tensor& of_tokens, const Tensor& of_heads, const Columns& columns) const;

  Device* device_ = nullptr;
  const parallel::Axis* group_ = nullptr;
};

}  // namespace preftune::nn
