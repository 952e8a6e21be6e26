#include "params/parameters.h"

#include <algorithm>
#include <iterator>
#include <string>
#include <utility>

#include "base/error.h"
#include "params/staging.h"

namespace preftune::params {

Parameters::Parameters(Device& device, const parallel::Mesh& mesh, const Storage& storage)
    : device_(device), mesh_(mesh), storage_(storage), groups_(1) {}

const Parameter& Parameters::declare(Placement placement, Role role, WeightFormat format) {
  return add({.placement = std::move(placement), .role = role}, format);
}

const Parameter& Parameters::declare_linear(Placement placement, Role role, WeightFormat format, Margin margin) {
  const bool is_ready =
      role == Role::kFrozen && !is_quantised(format) && storage_.frozen_type == device_.compute_type();
  return add(
      {.placement = std::move(placement), .role = role, .margin = is_ready ? margin : Margin{}, .has_one_writer = true},
      format);
}

const Parameter& Parameters::add(Parameter described, WeightFormat format) {
  const bool vector = described.placement.is_vector();
  const bool trained = described.role == Role::kTrained;
  require(vector || groups_.size() > 1, "a group has been begun");
  require(!is_quantised(format) || (!trained && !vector), "only a frozen matrix is quantised");
  Parameter& parameter = parameters_.emplace_back(std::move(described));
  const DType dtype = vector ? DType::kFp32 : trained ? device_.compute_type() : storage_.frozen_type;
  (vector ? groups_.front() : groups_.back()).add(parameter, format, dtype);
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
  for (Parameter& parameter : parameters_) {
    if (!parameter.quantised) continue;
    const WeightFormat format = parameter.quantised->format();
    const auto [codes, is_new] = scale_codes_.try_emplace(format);
    if (is_new && !scale_codes(format).empty()) codes->second = device_.upload(view_of(scale_codes(format)));
    parameter.quantised->allocate_tables(device_, codes->second);
  }
  count_as(bytes_.weights);
  list_optimizer_shards();
}

void Parameters::list_optimizer_shards() {
  for (const ParamGroup& group : groups_) {
    if (group.trained_length == 0) continue;
    const Tensor values = group.values.mine();
    optimizer_shards_.push_back({Range{0, values.cols}.shifted(state_length()), group.master, group.gradients.mine(),
                                 values.dtype == DType::kFp32 ? Tensor{} : values, &group == &groups_.front()});
  }
}

const std::vector<TensorShard>& Parameters::tensor_shards() const {
  if (!tensor_shards_.empty()) return tensor_shards_;
  size_t shard = 0;
  for (const ParamGroup& group : groups_) {
    if (group.trained_length == 0) continue;
    for (const Parameter* parameter : group.members) {
      if (parameter->role != Role::kTrained) continue;
      const Range mine = group.my_trained.shifted(-parameter->offset);
      const int64_t stride = parameter->placement.cols;
      for (Slice& slice : slices_within(parameter->placement, mine)) {
        tensor_shards_.push_back({std::move(slice.tensor), slice.global, slice.owned && owns_its_part_of(group), shard,
                                  slice.local.rows.begin * stride + slice.local.cols.begin - mine.begin, stride});
      }
    }
    ++shard;
  }
  return tensor_shards_;
}

std::vector<TensorInfo> Parameters::quantised_tensors(WeightFormat format) const {
  std::vector<TensorInfo> tensors;
  for (const Parameter& parameter : parameters_) {
    if (parameter.quantised && parameter.quantised->format() == format)
      std::ranges::move(parameter.placement.tensors(), std::back_inserter(tensors));
  }
  return tensors;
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
  for (const TensorShard& piece : tensor_shards()) {
    load_box(device_, piece.in(optimizer_shards_[piece.shard].master), source, piece.tensor, piece.box);
  }
  for (const OptimizerShard& shard : optimizer_shards_) {
    if (!shard.rounded.empty()) device_.run(op::Copy{shard.rounded, shard.master});
  }
}

void Parameters::load_frozen(TensorSource& source) const {
  for (const ParamGroup& group : groups_) {
    for (const Parameter* parameter : group.members) {
      if (parameter->role != Role::kFrozen || parameter->quantised) continue;
      const Tensor shape = parameter->with_margin();
      const int64_t in_a_word = size_of(DType::kInt32) / size_of(shape.dtype);
      const Range mine = group.frozen.kept_range().shifted(-parameter->offset).scaled(in_a_word);
      const Tensor kept = Tensor::dense(group.frozen.kept().data, shape.dtype, 1, mine.size());
      for (const Slice& slice : slices_within({shape.rows, shape.cols, parameter->placement.slices}, mine)) {
        const Box& local = slice.local;
        const Tensor to{kept.address(0, local.rows.begin * shape.cols + local.cols.begin - mine.begin), shape.dtype,
                        local.rows.size(), local.cols.size(), shape.cols};
        load_box(device_, to, source, slice.tensor, slice.global);
      }
    }
  }
}

void Parameters::load_quantised(TensorSource& source, const parallel::World& world) {
  for (const ParamGroup& group : groups_) {
    std::vector<const Parameter*> weights;
    std::map<std::string, std::unique_ptr<Quantizer>> by_name;  // In the same order on every rank.
    for (const Parameter* parameter : group.members) {
      if (!parameter->quantised) continue;
      weights.push_back(parameter);
      for (const TensorInfo& tensor : parameter->placement.tensors())
        by_name.emplace(tensor.name, make_quantizer(parameter->quantised->format(), tensor));
    }
    if (weights.empty()) continue;
    const auto quantizers = [&](const TensorInfo& tensor) -> Quantizer& { return *by_name.at(tensor.name); };
    world.run_and_agree([&] {
      for (const Parameter* weight : weights) weight->quantised->load_codes(device_, group.frozen, source, quantizers);
    });
    // Scales may be quantised in blocks that span the ranks, and ZeRO may keep a scale apart from its codes.
    std::vector<float> scales;
    for (const auto& [name, quantizer] : by_name)
      std::ranges::copy(quantizer->block_scales(), std::back_inserter(scales));
    mesh_.model_parallel.gather_disjoint(scales);
    for (auto next = scales.begin(); const auto& [name, quantizer] : by_name) {
      const std::span<float> own = quantizer->block_scales();
      next = std::ranges::copy_n(next, std::ssize(own), own.begin()).in;
      quantizer->finish();
    }
    for (const Parameter* weight : weights) weight->quantised->load_scales(device_, group.frozen, quantizers);
  }
}

void Parameters::all_gather_params() {
  require(std::ranges::count(groups_, 0, &ParamGroup::unshards) == std::ssize(groups_),
          "no group is unsharded while its values change");
  if (!divides(1) || gathers_values()) return;
  for (const ParamGroup& group : groups_) {
    if (group.my_trained.size() < group.trained_length)
      mesh_.shard.device().start_all_gather(group.values.whole(), group.values.mine());
  }
  finish_traffic();
}

Parameters::Unsharded Parameters::unshard(ParamGroup& group) {
  const bool is_first = group.unshards++ == 0;
  Unsharded unsharded{&group, Release{this}};
  if (!is_first) return unsharded;
  bool gathers = false;
  for (ShardedArray* array : {&group.values, &group.frozen}) {
    if (array->keeps_whole()) continue;
    array->open(device_);
    mesh_.shard.device().start_all_gather(array->whole(), array->mine());
    gathers = true;
  }
  if (gathers) {
    group.bind();
    gathering_.push_back(&group);
  } else {
    update_mirrors(group);
  }
  return unsharded;
}

// Values change only while their group is not unsharded, so a copy that is made here cannot go stale.
void Parameters::update_mirrors(const ParamGroup& group) {
  if (group.mirrors.empty() || group.unshards == 0) return;
  std::vector<op::CopyBlocks::Block> blocks;
  blocks.reserve(group.mirrors.size());
  for (const Mirror& mirror : group.mirrors) blocks.push_back(mirror.copy_into(mirror.in->with_margin()));
  device_.run(op::CopyBlocks{blocks});
}

void Parameters::release(ParamGroup& group) noexcept {
  if (--group.unshards > 0 || !gathers_values()) return;
  group.values.close();
  group.frozen.close();
  group.bind();
}

std::vector<Parameters::Unsharded> Parameters::unshard_all() {
  std::vector<Unsharded> all;
  all.reserve(groups_.size());
  for (ParamGroup& group : groups_) all.push_back(unshard(group));
  wait_for_params();
  return all;
}

void Parameters::wait_for_params() {
  if (!gathering_.empty()) finish_traffic();
}

void Parameters::finish_traffic() {
  mesh_.shard.device().finish_all();
  for (const ParamGroup* group : std::exchange(gathering_, {})) update_mirrors(*group);
}

void Parameters::keep_as_reference() {
  for (const ParamGroup& group : groups_) device_.run(op::Copy{group.other_values.kept(), group.values.kept()});
}

void Parameters::swap_with_reference() {
  for (ParamGroup& group : groups_) {
    require(storage_.keeps_reference && group.unshards == 0, "there is a reference, and no group is unsharded");
    std::swap(group.values, group.other_values);
    group.bind();
  }
}

}  // namespace preftune::params
