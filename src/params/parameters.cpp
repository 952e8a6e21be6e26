#include "params/parameters.h"

#include <utility>

#include "base/error.h"
#include "params/staging.h"

namespace preftune {

Parameters::Parameters(Device& device, const Mesh& mesh, const Storage& storage)
    : device_(device), mesh_(mesh), storage_(storage), units_(1) {}

const Parameter& Parameters::declare(Placement placement, Role role) {
  const bool vector = placement.is_vector();
  require(vector || units_.size() > 1, "a unit has been begun");
  Parameter& parameter = parameters_.emplace_back(Parameter{.placement = std::move(placement), .role = role});
  const DType dtype = vector ? DType::kFp32 : role == Role::kTrained ? device_.compute_type() : storage_.frozen_type;
  (vector ? units_.front() : units_.back()).add(parameter, dtype, storage_.double_quantised);
  return parameter;
}

void Parameters::allocate() {
  int64_t counted = device_.pool().live_bytes();
  const auto count_as = [&](int64_t& kind) {
    kind += device_.pool().live_bytes() - std::exchange(counted, device_.pool().live_bytes());
  };
  for (Unit& unit : units_) {
    const bool vectors = &unit == &units_.front();
    unit.divide(vectors ? 1 : mesh_.shard.size(), vectors ? 0 : mesh_.shard.rank());
    const DType dtype = vectors ? DType::kFp32 : device_.compute_type();
    unit.values = {device_, dtype, unit.trained_length, unit.my_trained, !gathers_values()};
    if (storage_.keeps_reference)
      unit.other_values = {device_, dtype, unit.trained_length, unit.my_trained, !gathers_values()};
    unit.frozen = {device_, DType::kInt32, unit.frozen_length, unit.my_frozen, !gathers_values()};
    count_as(bytes_.weights);
    unit.gradients = {device_, DType::kFp32, unit.trained_length, unit.my_trained, !scatters_gradients()};
    count_as(bytes_.gradients);
    unit.master = dtype == DType::kFp32 ? Buffer::borrow(unit.values.mine())
                                        : device_.zeros(DType::kFp32, 1, unit.my_trained.size(), storage_.masters);
    count_as(bytes_.optimizer);
    unit.bind();
  }
  if (storage_.double_quantised) allocate_scale_tables();
  count_as(bytes_.weights);
  list_pieces();
}

void Parameters::list_pieces() {
  for (const Unit& unit : units_) {
    if (unit.trained_length == 0) continue;
    const bool vectors = &unit == &units_.front();
    const Tensor values = unit.values.mine();
    stretches_.push_back({Range{0, values.cols}.shifted(state_length()), unit.master, unit.gradients.mine(),
                          values.dtype == DType::kFp32 ? Tensor{} : values, vectors});
    for (const Parameter* parameter : unit.members) {
      if (parameter->role != Role::kTrained) continue;
      const Range mine = unit.my_trained.shifted(-parameter->offset);
      const int64_t stride = parameter->placement.cols;
      for (Slice& slice : slices_within(parameter->placement, mine)) {
        pieces_.push_back({std::move(slice.tensor), slice.global, slice.owned && (!vectors || mesh_.shard.rank() == 0),
                           stretches_.size() - 1, slice.local.rows.begin * stride + slice.local.cols.begin - mine.begin,
                           stride});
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
  for (const Piece& piece : pieces_) {
    load_box(device_, piece.in(stretches_[piece.stretch].master), source, piece.tensor, piece.box);
  }
  for (const Stretch& stretch : stretches_) {
    if (!stretch.rounded.empty()) device_.run(op::Copy{stretch.rounded, stretch.master});
  }
}

void Parameters::load_frozen(TensorSource& source) const {
  for (const Unit& unit : units_) {
    for (const Parameter* parameter : unit.members) {
      if (parameter->role != Role::kFrozen) continue;
      const Tensor& shape = parameter->value;
      const int64_t in_a_word = size_of(DType::kInt32) / size_of(shape.dtype);
      const Range mine = unit.frozen.kept_range().shifted(-parameter->offset).scaled(in_a_word);
      const Tensor kept = Tensor::dense(unit.frozen.kept().data, shape.dtype, 1, mine.size());
      for (const Slice& slice : slices_within(parameter->placement, mine)) {
        const Box& local = slice.local;
        const Tensor to{kept.address(0, local.rows.begin * shape.cols + local.cols.begin - mine.begin), shape.dtype,
                        local.rows.size(), local.cols.size(), shape.cols};
        load_box(device_, to, source, slice.tensor, slice.global);
      }
    }
  }
}

void Parameters::share_values() {
  if (!divides(1) || gathers_values()) return;
  for (const Unit& unit : units_) {
    if (unit.my_trained.size() < unit.trained_length)
      mesh_.shard.device().start_all_gather(unit.values.whole(), unit.values.mine());
  }
  finish_traffic();
}

Parameters::Hold Parameters::hold(Unit& unit) {
  if (unit.holds++ == 0 && gathers_values()) {
    for (ShardedArray* array : {&unit.values, &unit.frozen}) {
      if (array->keeps_whole()) continue;
      array->open(device_);
      mesh_.shard.device().start_all_gather(array->whole(), array->mine());
      gathering_ = true;
    }
    unit.bind();
  }
  return {&unit, Release{this}};
}

void Parameters::release(Unit& unit) noexcept {
  if (--unit.holds > 0 || !gathers_values()) return;
  unit.values.close();
  unit.frozen.close();
  unit.bind();
}

std::vector<Parameters::Hold> Parameters::hold_all() {
  std::vector<Hold> holds;
  holds.reserve(units_.size());
  for (Unit& unit : units_) holds.push_back(hold(unit));
  await_values();
  return holds;
}

void Parameters::await_values() {
  if (gathering_) finish_traffic();
}

void Parameters::finish_traffic() {
  mesh_.shard.device().finish_all();
  gathering_ = false;
}

void Parameters::keep_as_reference() {
  for (const Unit& unit : units_) device_.run(op::Copy{unit.other_values.kept(), unit.values.kept()});
}

void Parameters::swap_with_reference() {
  for (Unit& unit : units_) {
    require(storage_.keeps_reference && unit.holds == 0, "there is a reference, and no unit is held");
    std::swap(unit.values, unit.other_values);
    unit.bind();
  }
}

}  // namespace preftune
