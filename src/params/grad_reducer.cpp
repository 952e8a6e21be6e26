#include "params/grad_reducer.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace preftune::params {

GradReducer::GradReducer(Parameters& parameters, const parallel::Mesh& mesh, Device& device)
    : parameters_(parameters), mesh_(mesh), device_(device) {}

void GradReducer::open(ParamGroup& group) {
  if (group.gradients.keeps_whole()) return;
  if (in_flight_ == &group) wait();
  group.gradients.open(device_);
  device_.run(op::Zero{group.gradients.whole()});
  group.bind();
}

void GradReducer::close(ParamGroup& group, bool done) {
  const bool final = last_ && done;
  sent_ |= final;
  if (!final && !parameters_.scatters_gradients()) return;
  sum_partial_gradients(group);
  if (group.trained_length == 0) return;
  wait();
  in_flight_ = &group;
  in_flight_is_final_ = final;
  const Tensor& whole = group.gradients.whole();
  if (mesh_.shard.size() == 1) {
    wait();
  } else {
    mesh_.shard.device().start_reduce_scatter(whole.slice_cols(group.my_trained), whole);
  }
}

// Waiting here, just before the next unit sets out, lets each sum run beside a whole unit's computation.
void GradReducer::wait() {
  parameters_.finish_traffic();
  ParamGroup* const group = std::exchange(in_flight_, nullptr);
  if (group == nullptr) return;
  ShardedArray& gradients = group->gradients;
  const Range mine = group->my_trained;
  if (gradients.keeps_whole()) {
    device_.run(op::Zero{gradients.whole().slice_cols({0, mine.begin})});
    device_.run(op::Zero{gradients.whole().slice_cols({mine.end, group->trained_length})});
  } else {
    device_.run(op::Scale{.out = gradients.mine(), .in = gradients.whole().slice_cols(mine), .accumulate = true});
    gradients.close();
    group->bind();
  }
  if (in_flight_is_final_) mesh_.replica.device().start_all_reduce(gradients.mine());
}

double GradReducer::finish() {
  std::deque<ParamGroup>& units = parameters_.groups();
  last_ = true;
  if (!sent_) {
    for (size_t i = units.size(); --i > 0;) close(units[i]);
  }
  sent_ = false;
  wait();
  const ParamGroup& vectors = units.front();
  sum_partial_gradients(vectors);
  mesh_.shard.device().all_reduce(vectors.gradients.whole());
  mesh_.replica.device().all_reduce(vectors.gradients.whole());
  return norm();
}

void GradReducer::discard() {
  for (const OptimizerShard& shard : parameters_.optimizer_shards()) device_.run(op::Zero{shard.gradient});
}

// The ranks that share a slice differ from slice to slice, so the sum runs over whole global tensors, laid end to end.
void GradReducer::sum_partial_gradients(const ParamGroup& group) {
  if (mesh_.tensor.size() == 1) return;
  struct Part {
    const Slice* slice;
    Tensor gradient;
    Range tensor;
  };
  std::vector<Part> parts;
  Range tensor;
  for (const Parameter* parameter : group.members) {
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

double GradReducer::norm() {
  // Replicas now hold the same gradients, so they divide the work.
  const std::vector<TensorShard>& pieces = parameters_.tensor_shards();
  const Buffer squares = device_.zeros(DType::kFp32, 1, std::ssize(pieces));
  for (int64_t i = mesh_.replica.rank(); i < squares.cols; i += mesh_.replica.size()) {
    const TensorShard& piece = pieces[i];
    if (!piece.owned) continue;
    device_.run(
        op::SumSquares{squares.slice_cols({i, i + 1}), piece.in(parameters_.optimizer_shards()[piece.shard].gradient)});
  }
  std::vector<float> parts = device_.download(squares);
  mesh_.replica.host().gather_disjoint(parts);
  double total = std::accumulate(parts.begin(), parts.end(), 0.0);
  mesh_.model_parallel.sum(std::span(&total, 1));
  return std::sqrt(total);
}

}  // namespace preftune::params
