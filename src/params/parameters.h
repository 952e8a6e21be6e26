// A model's parameters on one rank, in units. Over the mesh's shard group, ZeRO stage 1 divides each unit's masters
// (and so the optimiser's state), stage 2 its gradients too, and stage 3 all that it has. Vectors are too small to be
// worth that: they make one unit, which every rank keeps whole.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "parallel/mesh.h"
#include "params/unit.h"

namespace preftune {

struct Storage {
  DType frozen_type = DType::kFp32;  // Of frozen matrices.
  bool double_quantised = false;
  int zero_stage = 0;
  Memory masters = Memory::kDevice;  // Where they are, if they are not the values themselves.
  bool keeps_reference = false;      // A second copy of the trained values.
};

// All of one unit that this rank updates. An optimiser's state is a flat array of these, end to end.
struct Stretch {
  Range extent;  // In such an array.
  Tensor master;
  Tensor gradient;
  Tensor rounded;  // Empty where the layers read the master itself.
  bool vectors = false;
};

// A box of a global tensor that lies in a stretch.
struct Piece {
  TensorInfo tensor;
  Box box;
  bool owned = true;  // Of the ranks of Mesh::copy that update these values, exactly one owns them.
  size_t stretch = 0;
  int64_t offset = 0;  // In the stretch.
  int64_t stride = 0;

  // Its view of a tensor like those of its stretch.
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
    void operator()(Unit* unit) const { parameters->release(*unit); }
  };

 public:
  using Hold = std::unique_ptr<Unit, Release>;

  Parameters(Device& device, const Mesh& mesh, const Storage& storage);

  // Layers declare their parameters in the order of the forward pass. Matrices join the unit that was last begun.
  // The references stay valid.
  Unit& begin_unit() { return units_.emplace_back(); }
  const Parameter& declare(Placement placement, Role role);

  // After the last declaration.
  void allocate();

  std::vector<TensorInfo> global_tensors(std::optional<Role> role = std::nullopt) const;
  std::deque<Unit>& units() { return units_; }  // That of the vectors comes first.
  const std::vector<Stretch>& stretches() const { return stretches_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  int64_t state_length() const { return stretches_.empty() ? 0 : stretches_.back().extent.end; }
  const StateBytes& bytes() const { return bytes_; }  // With the masters as the optimiser's.

  // Whether each forward pass, or each backward pass, is a collective of the shard group.
  bool gathers_values() const { return divides(3); }
  bool scatters_gradients() const { return divides(2); }

  // Each reads this rank's part and no more. After load_trained(), as after an update, comes share_values().
  void load_trained(TensorSource& source) const;
  void load_frozen(TensorSource& source) const;
  // Collective. Quantises as it reads, a unit at a time.
  void load_quantised(TensorSource& source, const World& world);

  // Collective. Gives each rank the new values of those parts that others update.
  void share_values();

  // Collective. A unit's values can be read from the next finish_traffic() or await_values() until its last hold ends.
  Hold hold(Unit& unit);
  std::vector<Hold> hold_all();
  void await_values();
  // Also waits for any sums over the shard group.
  void finish_traffic();

  // With Storage::keeps_reference. The first makes the present values the reference. The second lets the layers read
  // those, or the trained ones again. No unit may be held.
  void keep_as_reference();
  void swap_with_reference();

 private:
  bool divides(int stage) const { return storage_.zero_stage >= stage && mesh_.shard.size() > 1; }
  void allocate_scale_tables();
  void list_pieces();
  void release(Unit& unit) noexcept;

  Device& device_;
  const Mesh& mesh_;
  Storage storage_;
  std::deque<Parameter> parameters_;
  std::deque<Unit> units_;
  std::vector<Buffer> scale_tables_;  // Double quantisation's, which are small.
  std::vector<Stretch> stretches_;
  std::vector<Piece> pieces_;
  StateBytes bytes_;
  bool gathering_ = false;
};

}  // namespace preftune
