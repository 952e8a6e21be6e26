// A model's parameters on one rank, in groups. Over the mesh's shard axis, ZeRO stage 1 divides each group's masters
// (and so the optimiser's state), stage 2 its gradients too, and stage 3 all that it has. Vectors are too small to be
// worth that: they make one group, which every rank keeps whole.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "parallel/mesh.h"
#include "params/param_group.h"

namespace preftune::params {

struct Storage {
  DType frozen_type = DType::kFp32;  // Of frozen matrices in WeightFormat::kFloat.
  int zero_stage = 0;
  Memory masters = Memory::kDevice;  // Where they are, if they are not the values themselves.
  bool keeps_reference = false;      // A second copy of the trained values.
};

// All of one group that this rank updates. An optimiser's state is a flat array of these, end to end.
struct OptimizerShard {
  Range extent;  // In such an array.
  Tensor master;
  Tensor gradient;
  Tensor rounded;  // Empty where the layers read the master itself.
  bool vectors = false;
};

// A box of a global tensor that lies in an OptimizerShard.
struct TensorShard {
  TensorInfo tensor;
  Box box;
  bool owned = true;  // Of the ranks of Mesh::model_parallel that update these values, exactly one owns them.
  size_t shard = 0;
  int64_t offset = 0;  // In that shard.
  int64_t stride = 0;

  // Its view of a tensor like those of its shard.
  Tensor in(const Tensor& flat) const {
    return flat.empty() ? flat : Tensor{flat.address(0, offset), flat.dtype, box.rows.size(), box.cols.size(), stride};
  }
};

// What stays on the device from step to step.
struct StateBytes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;

  int64_t total() const { return weights + gradients + optimizer; }
};

class Parameters {
  struct Release {
    Parameters* parameters;
    void operator()(ParamGroup* group) const { parameters->release(*group); }
  };

 public:
  using Unsharded = std::unique_ptr<ParamGroup, Release>;

  Parameters(Device& device, const parallel::Mesh& mesh, const Storage& storage);

  // Layers declare their parameters in the order of the forward pass. Matrices join the group that was last begun.
  // The references stay valid.
  ParamGroup& begin_group() { return groups_.emplace_back(); }
  const Parameter& declare(Placement placement, Role role, WeightFormat format = WeightFormat::kFloat);
  // A weight whose gradient one matmul computes, if it is trained. A frozen one in the compute type gets the margin.
  const Parameter& declare_linear(Placement placement, Role role, WeightFormat format, Margin margin);
  // Of the group that was last begun. The copy is up to date whenever the group's values can be read.
  void declare_mirror(const Mirror& mirror) { groups_.back().mirrors.push_back(mirror); }

  // After the last declaration.
  void allocate();

  std::vector<TensorInfo> global_tensors(std::optional<Role> role = std::nullopt) const;
  std::vector<TensorInfo> quantised_tensors(WeightFormat format) const;
  std::deque<ParamGroup>& groups() { return groups_; }  // That of the vectors comes first.
  const std::vector<OptimizerShard>& optimizer_shards() const { return optimizer_shards_; }
  // Listed at the first call, since a model may have tens of thousands and the planner seldom needs them.
  const std::vector<TensorShard>& tensor_shards() const;
  int64_t state_length() const { return optimizer_shards_.empty() ? 0 : optimizer_shards_.back().extent.end; }
  const StateBytes& bytes() const { return bytes_; }  // With the masters as the optimiser's.

  // Whether this rank's part of a group counts in norms and is saved. Every member of a shard group has all vectors.
  bool owns_its_part_of(const ParamGroup& group) const { return &group != &groups_.front() || mesh_.shard.rank() == 0; }

  // Whether each forward pass, or each backward pass, is a collective of the shard group.
  bool gathers_values() const { return divides(3); }
  bool scatters_gradients() const { return divides(2); }

  // Each reads this rank's part and no more. After load_trained(), as after an update, comes all_gather_params().
  void load_trained(TensorSource& source) const;
  void load_frozen(TensorSource& source) const;
  // Collective. Quantises as it reads, a group at a time.
  void load_quantised(TensorSource& source, const parallel::World& world);

  // Collective. Gives each rank the new values of those parts that others update.
  void all_gather_params();

  // Collective. A group's values can be read from the next finish_traffic() or wait_for_params(), for as long as
  // any result of unshard() on it lives.
  Unsharded unshard(ParamGroup& group);
  std::vector<Unsharded> unshard_all();
  void wait_for_params();
  // Also waits for any sums over the shard group.
  void finish_traffic();

  // With Storage::keeps_reference: makes the present values the reference.
  void keep_as_reference();
  // Lets the layers read the reference, or the trained values again. No group may be unsharded.
  void swap_with_reference();

 private:
  bool divides(int stage) const { return storage_.zero_stage >= stage && mesh_.shard.size() > 1; }
  const Parameter& add(Parameter described, WeightFormat format);
  void list_optimizer_shards();
  void update_mirrors(const ParamGroup& group);
  void release(ParamGroup& group) noexcept;

  Device& device_;
  const parallel::Mesh& mesh_;
  Storage storage_;
  std::deque<Parameter> parameters_;
  std::deque<ParamGroup> groups_;
  std::map<WeightFormat, Buffer> scale_codes_;  // Of each quantised format in use.
  std::vector<OptimizerShard> optimizer_shards_;
  mutable std::vector<TensorShard> tensor_shards_;
  StateBytes bytes_;
  std::vector<const ParamGroup*> gathering_;
};

}  // namespace preftune::params
