#include "params/parameters.h"

#include <utility>

#include "base/error.h"
#include "params/staging.h"

namespace preftune::params {

Parameters::Parameters(Device& device, const parallel::Mesh& mesh, const Storage& storage)
    : device_(device), mesh_(mesh), storage_(storage), groups_(1) {}

const Parameter& Parameters::declare(Placement placement, Role role) {
  const bool vector = placement.is_vector();
  require(vector || groups_.size() > 1, "a unit has been begun");
  Parameter& parameter = parameters_.emplace_back(Parameter{.placement = std::move(placement), .role = role});
  const DType dtype = vector ? DType::kFp32 : role == Role::kTrained ? device_.compute_type() : storage_.frozen_type;
  (vector ? groups_.front() : groups_.back()).add(parameter, dtype, storage_.double_quantised);
  return parameter;
}

void Parameters::allocate() {
  int64_t counted = device_.pool().live_bytes();
  const auto count_as = [&](int64_t& kind) {
    kind += device_.pool().live_bytes() - std::exchange(counted, device_.pool().live_bytes());
  };
  for (ParamGroup& group : groups_) {
    const bool vectors = &group == &groups_.front();
    group.divide(vectors ? 1 : mesh_.shard.size(), vectors ? 0 : mesh_.shard.rank());
    const DType dtype = vectors ? DType::kFp32 : device_.compute_type();
    group.values = {device_, dtype, group.trained_length, group.my_trained, !gathers_values()};
    if (storage_.keeps_reference)
      group.other_values = {device_, dtype, group.trained_length, group.my_trained, !gathers_values()};
    group.frozen = {device_, DType::kInt32, group.frozen_length, group.my_frozen, !gathers_values()};
    count_as(bytes_.weights);
    group.gradients = {device_, DType::kFp32, group.trained_length, group.my_trained, !scatters_gradients()};
    count_as(bytes_.gradients);
    group.master = dtype == DType::kFp32 ? Buffer::borrow(group.values.mine())
                                         : device_.zeros(DType::kFp32, 1, group.my_trained.size(), storage_.masters);
    count_as(bytes_.optimizer);
    group.bind();
  }
  if (storage_.double_quantised) allocate_scale_tables();
  count_as(bytes_.weights);
  list_shards();
}

void Parameters::list_shards() {
  for (const ParamGroup& group : groups_) {
    if (group.trained_length == 0) continue;
    const bool vectors = &group == &groups_.front();
    const Tensor values = group.values.mine();
    optimizer_shards_.push_back({Range{0, values.cols}.shifted(state_length()), group.master, group.gradients.mine(),
                                 values.dtype == DType::kFp32 ? Tensor{} : values, vectors});
    for (const Parameter* parameter : group.members) {
      if (parameter->role != Role::kTrained) continue;
      const Range mine = group.my_trained.shifted(-parameter->offset);
      const int64_t stride = parameter->placement.cols;
      for (Slice& slice : slices_within(parameter->placement, mine)) {
        tensor_shards_.push_back({std::move(slice.tensor), slice.global,
                                  slice.owned && (!vectors || mesh_.shard.rank() == 0), optimizer_shards_.size() - 1,
                                  slice.local.rows.begin * stride + slice.local.cols.begin - mine.begin, stride});
      }
    }
  }
}

std::vector<TensorInfo> Parameters::global_tensors(std::optional<Role> role) const {
  std::vector<TensorInfo> tensors;
  for (const Parameter& parameter : parameters_) {
    if (role && parameter.role != role) continue;
    for (TensorInfo& tensor : parameter.placement.tensors()) tensors.push_back(std::move(tensor));
  }
  return tensors;
}

void Parameters::load_trained(TensorSource& source) const {
  for (const TensorShard& piece : tensor_shards_) {
    load_box(device_, piece.in(optimizer_shards_[piece.shard].master), source, piece.tensor, piece.box);
  }
  for (const OptimizerShard& shard : optimizer_shards_) {
    if (!shard.rounded.empty()) device_.run(op::Copy{shard.rounded, shard.master});
  }
}

void Parameters::load_frozen(TensorSource& source) const {
  for (const ParamGroup& group : groups_) {
    for (const Parameter* parameter : group.members) {
      if (parameter->role != Role::kFrozen) continue;
      const Tensor& shape = parameter->value;
      const int64_t in_a_word = size_of(DType::kInt32) / size_of(shape.dtype);
      const Range mine = group.frozen.kept_range().shifted(-parameter->offset).scaled(in_a_word);
      const Tensor kept = Tensor::dense(group.frozen.kept().data, shape.dtype, 1, mine.size());
      for (const Slice& slice : slices_within(parameter->placement, mine)) {
        const Box& local = slice.local;
        const Tensor to{kept.address(0, local.rows.begin * shape.cols + local.cols.begin - mine.begin), shape.dtype,
                        local.rows.size(), local.cols.size(), shape.cols};
        load_box(device_, to, source, slice.tensor, slice.global);
      }
    }
  }
}

void Parameters::all_gather_params() {
  if (!divides(1) || gathers_values()) return;
  for (const ParamGroup& group : groups_) {
    if (group.my_trained.size() < group.trained_length)
      mesh_.shard.device().start_all_gather(group.values.whole(), group.values.mine());
  }
  finish_traffic();
}

Parameters::Unsharded Parameters::unshard(ParamGroup& group) {
  if (group.holds++ == 0 && gathers_values()) {
    for (ShardedArray* array : {&group.values, &group.frozen}) {
      if (array->keeps_whole()) continue;
      array->open(device_);
      mesh_.shard.device().start_all_gather(array->whole(), array->mine());
      gathering_ = true;
    }
    group.bind();
  }
  return {&group, Release{this}};
}

void Parameters::release(ParamGroup& group) noexcept {
  if (--group.holds > 0 || !gathers_values()) return;
  group.values.close();
  group.frozen.close();
  group.bind();
}

std::vector<Parameters::Unsharded> Parameters::unshard_all() {
  std::vector<Unsharded> holds;
  holds.reserve(groups_.size());
  for (ParamGroup& group : groups_) holds.push_back(unshard(group));
  wait_for_params();
  return holds;
}

void Parameters::wait_for_params() {
  if (gathering_) finish_traffic();
}

void Parameters::finish_traffic() {
  mesh_.shard.device().finish_all();
  gathering_ = false;
}

void Parameters::keep_as_reference() {
  for (const ParamGroup& group : groups_) device_.run(op::Copy{group.other_values.kept(), group.values.kept()});
}

void Parameters::swap_with_reference() {
  for (ParamGroup& group : groups_) {
    require(storage_.keeps_reference && group.holds == 0, "there is a reference, and no unit is held");
    std::swap(group.values, group.other_values);
    group.bind();
  }
}

}  // namespace preftune::params
