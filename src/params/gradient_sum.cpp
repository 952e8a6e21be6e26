#include "params/gradient_sum.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace preftune {

GradientSum::GradientSum(Parameters& parameters, const Mesh& mesh, Device& device)
    : parameters_(parameters), mesh_(mesh), device_(device) {}

void GradientSum::open(Unit& unit) {
  if (unit.gradients.keeps_whole()) return;
  if (travelling_ == &unit) settle();
  unit.gradients.open(device_);
  device_.run(op::Zero{unit.gradients.whole()});
  unit.bind();
}

void GradientSum::close(Unit& unit, bool done) {
  const bool final = last_ && done;
  sent_ |= final;
  if (!final && !parameters_.scatters_gradients()) return;
  sum_partial_gradients(unit);
  if (unit.trained_length == 0) return;
  settle();
  travelling_ = &unit;
  travelling_is_final_ = final;
  const Tensor& whole = unit.gradients.whole();
  if (mesh_.shard.size() == 1) {
    settle();
  } else {
    mesh_.shard.device().start_reduce_scatter(whole.slice_cols(unit.my_trained), whole);
  }
}

// Waiting here, just before the next unit sets out, lets each sum run beside a whole unit's computation.
void GradientSum::settle() {
  parameters_.finish_traffic();
  Unit* const unit = std::exchange(travelling_, nullptr);
  if (unit == nullptr) return;
  ShardedArray& gradients = unit->gradients;
  const Range mine = unit->my_trained;
  if (gradients.keeps_whole()) {
    device_.run(op::Zero{gradients.whole().slice_cols({0, mine.begin})});
    device_.run(op::Zero{gradients.whole().slice_cols({mine.end, unit->trained_length})});
  } else {
    device_.run(op::Scale{.out = gradients.mine(), .in = gradients.whole().slice_cols(mine), .accumulate = true});
    gradients.close();
    unit->bind();
  }
  if (travelling_is_final_) mesh_.replica.device().start_all_reduce(gradients.mine());
}

double GradientSum::finish() {
  std::deque<Unit>& units = parameters_.units();
  last_ = true;
  if (!sent_) {
    for (size_t i = units.size(); --i > 0;) close(units[i]);
  }
  sent_ = false;
  settle();
  const Unit& vectors = units.front();
  sum_partial_gradients(vectors);
  mesh_.shard.device().all_reduce(vectors.gradients.whole());
  mesh_.replica.device().all_reduce(vectors.gradients.whole());
  return norm();
}

void GradientSum::discard() {
  for (const Stretch& stretch : parameters_.stretches()) device_.run(op::Zero{stretch.gradient});
}

// The ranks that share a slice differ from slice to slice, so the sum runs over whole global tensors, laid end to end.
void GradientSum::sum_partial_gradients(const Unit& unit) {
  if (mesh_.tensor.size() == 1) return;
  struct Part {
    const Slice* slice;
    Tensor gradient;
    Range tensor;
  };
  std::vector<Part> parts;
  Range tensor;
  for (const Parameter* parameter : unit.members) {
    for (const Slice& slice : parameter->placement.slices) {
      if (parameter->role != Role::kTrained || !slice.partial_gradient) continue;
      if (parts.empty() || parts.back().slice->tensor != slice.tensor)
        tensor = Range{0, slice.tensor.rows() * slice.tensor.cols()}.shifted(tensor.end);
      parts.push_back({&slice, view_of(parameter->gradient, slice.local), tensor});
    }
  }
  if (parts.empty()) return;
  const Buffer all = device_.zeros(DType::kFp32, 1, tensor.end);
  const auto place_of = [&](const Part& part) {
    const TensorInfo& info = part.slice->tensor;
    return view_of(all.slice_cols(part.tensor).reshaped(info.rows(), info.cols()), part.slice->global);
  };
  for (const Part& part : parts) device_.run(op::Copy{place_of(part), part.gradient});
  mesh_.tensor.device().all_reduce(all);
  for (const Part& part : parts) device_.run(op::Copy{part.gradient, place_of(part)});
}

double GradientSum::norm() {
  // Replicas now hold the same gradients, so they divide the work.
  const std::vector<Piece>& pieces = parameters_.pieces();
  const Buffer squares = device_.zeros(DType::kFp32, 1, std::ssize(pieces));
  for (int64_t i = mesh_.replica.rank(); i < squares.cols; i += mesh_.replica.size()) {
    const Piece& piece = pieces[i];
    if (!piece.owned) continue;
    device_.run(
        op::SumSquares{squares.slice_cols({i, i + 1}), piece.in(parameters_.stretches()[piece.stretch].gradient)});
  }
  std::vector<float> parts = device_.download(squares);
  mesh_.replica.host().overlay(parts);
  double total = std::accumulate(parts.begin(), parts.end(), 0.0);
  mesh_.copy.sum(std::span(&total, 1));
  return std::sqrt(total);
}

}  // namespace preftune
