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
  group.bind();
  const Tensor& whole = group.gradients.whole();
  int64_t done = 0;
  const auto zero_up_to = [&](int64_t end) {
    if (done < end) device_.run(op::Zero{whole.slice_cols({done, end})});
  };
  for (const Parameter* parameter : group.members) {
    if (parameter->role != Role::kTrained || !parameter->has_one_writer) continue;
    zero_up_to(parameter->offset);
    done = parameter->offset + parameter->gradient.size();
    parameter->gradient_is_undefined = true;
  }
  zero_up_to(whole.cols);
}

void GradReducer::close(ParamGroup& group, bool done) {
  for (const Parameter* parameter : group.members) {
    if (std::exchange(parameter->gradient_is_undefined, false)) device_.run(op::Zero{parameter->gradient});
  }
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

// Waiting here, just before the next group's sum starts, lets each sum run beside a whole group's computation.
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
  std::deque<ParamGroup>& groups = parameters_.groups();
  last_ = true;
  if (!sent_) {
    for (size_t i = groups.size(); --i > 0;) close(groups[i]);
  }
  sent_ = false;
  wait();
  const ParamGroup& vectors = groups.front();
  sum_partial_gradients(vectors);
  mesh_.shard.device().all_reduce(vectors.gradients.whole());
  mesh_.replica.device().all_reduce(vectors.gradients.whole());
  return norm();
}

void GradReducer::discard() {
  for (const OptimizerShard& shard : parameters_.optimizer_shards()) device_.run(op::Zero{shard.gradient});
}

// The ranks that share a slice differ from slice to slice, so the sum runs over whole global tensors, laid end to end.
// Such a slice has whole rows of its tensor, and neighbours, such as a stack's, make one run.
GradReducer::PartialGradients GradReducer::partial_gradients_of(const ParamGroup& group) {
  PartialGradients partial;
  const TensorInfo* tensor = nullptr;
  int64_t tensor_start = 0;
  for (const Parameter* parameter : group.members) {
    if (parameter->role != Role::kTrained) continue;
    for (const Slice& slice : parameter->placement.slices) {
      if (!slice.partial_gradient) continue;
      if (tensor == nullptr || *tensor != slice.tensor) {
        tensor = &slice.tensor;
        tensor_start = std::exchange(partial.length, partial.length + tensor->rows() * tensor->cols());
      }
      const PartialRun run{elements_of(parameter->placement, slice).shifted(parameter->offset),
                           tensor_start + slice.global.rows.begin * tensor->cols() + slice.global.cols.begin};
      if (run.gradients.empty()) continue;
      PartialRun* last = partial.runs.empty() ? nullptr : &partial.runs.back();
      if (last != nullptr && last->gradients.end == run.gradients.begin &&
          last->place + last->gradients.size() == run.place) {
        last->gradients.end = run.gradients.end;
      } else {
        partial.runs.push_back(run);
      }
    }
  }
  return partial;
}

void GradReducer::sum_partial_gradients(const ParamGroup& group) {
  if (mesh_.tensor.size() == 1) return;
  if (!partial_.contains(&group)) partial_.emplace(&group, partial_gradients_of(group));
  const PartialGradients& partial = partial_.at(&group);
  if (partial.length == 0) return;
  const Buffer all = device_.zeros(DType::kFp32, 1, partial.length);
  const auto in_all = [&](const PartialRun& run) {
    return all.slice_cols({run.place, run.place + run.gradients.size()});
  };
  const Tensor& gradients = group.gradients.whole();
  for (const PartialRun& run : partial.runs) device_.run(op::Copy{in_all(run), gradients.slice_cols(run.gradients)});
  mesh_.tensor.device().all_reduce(all);
  for (const PartialRun& run : partial.runs) device_.run(op::Copy{gradients.slice_cols(run.gradients), in_all(run)});
}

// This rank's part of each group, but for the slices that another rank owns. The padding between parameters has a
// gradient of zero, so it need not be left out.
std::vector<Tensor> GradReducer::owned_gradients() const {
  std::vector<Tensor> runs;
  for (const ParamGroup& group : parameters_.groups()) {
    if (!parameters_.owns_its_part_of(group)) continue;
    const auto add = [&](Range run) {
      run = intersect(run, group.my_trained);
      if (!run.empty()) runs.push_back(group.gradients.mine().slice_cols(run.shifted(-group.my_trained.begin)));
    };
    Range run;
    for (const Parameter* parameter : group.members) {
      if (parameter->role != Role::kTrained) continue;
      for (const Slice& slice : parameter->placement.slices) {
        const Range elements = elements_of(parameter->placement, slice).shifted(parameter->offset);
        if (elements.empty()) continue;
        if (slice.owned) {
          run = {run.empty() ? elements.begin : run.begin, elements.end};
        } else {
          add(std::exchange(run, {}));
        }
      }
    }
    add(run);
  }
  return runs;
}

double GradReducer::norm() {
  if (!owned_) owned_ = owned_gradients();
  // Replicas now hold the same gradients, so they divide the work.
  const Buffer squares = device_.zeros(DType::kFp32, 1, std::ssize(*owned_));
  for (int64_t i = mesh_.replica.rank(); i < squares.cols; i += mesh_.replica.size())
    device_.run(op::SumSquares{squares.slice_cols({i, i + 1}), (*owned_)[i]});
  std::vector<float> parts = device_.download(squares);
  mesh_.replica.host().gather_disjoint(parts);
  double total = std::accumulate(parts.begin(), parts.end(), 0.0);
  mesh_.model_parallel.sum(std::span(&total, 1));
  return std::sqrt(total);
}

}  // namespace preftune::params
