#include "params/gradient_sum.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace preftune {
namespace {

// Large enough to reach a link's bandwidth, and small enough that the first bucket leaves early.
constexpr int64_t kHostBucketValues = int64_t{1} << 20;
constexpr int64_t kDeviceBucketValues = int64_t{1} << 24;

}  // namespace

GradientSum::GradientSum(const Parameters& parameters, const Mesh& mesh, Device& device)
    : parameters_(parameters), mesh_(mesh), device_(device), unsent_(parameters.gradients().cols) {}

void GradientSum::start_buckets_from(int64_t offset) {
  const int64_t bucket = device_.backend().info().host_memory ? kHostBucketValues : kDeviceBucketValues;
  while (unsent_ > 0) {
    const int64_t begin = std::max<int64_t>(0, unsent_ - bucket);
    if (begin < offset) return;
    mesh_.data.device().start_all_reduce(parameters_.gradients().slice_cols({begin, unsent_}));
    unsent_ = begin;
  }
}

double GradientSum::finish() {
  start_buckets_from(0);
  mesh_.data.device().finish_all();
  unsent_ = parameters_.gradients().cols;
  for (const Parameter& parameter : parameters_.trained()) sum_partial_gradients(parameter);
  return norm();
}

// The ranks that share a slice differ from slice to slice, so the sum runs over the whole global tensor.
void GradientSum::sum_partial_gradients(const Parameter& parameter) {
  const std::vector<Slice>& slices = parameter.placement.slices;
  for (auto first = slices.begin(), last = first; first != slices.end(); first = last) {
    last = std::find_if(first, slices.end(), [&](const Slice& slice) { return slice.tensor != first->tensor; });
    if (!first->partial_gradient || mesh_.tensor.size() == 1) continue;
    const Buffer whole = device_.zeros(DType::kFp32, first->tensor.rows(), first->tensor.cols());
    for (const Slice& slice : std::span(first, last)) {
      device_.run(op::Copy{view_of(whole, slice.global), view_of(parameter.gradient, slice.local)});
    }
    mesh_.tensor.device().all_reduce(whole);
    for (const Slice& slice : std::span(first, last)) {
      device_.run(op::Copy{view_of(parameter.gradient, slice.local), view_of(whole, slice.global)});
    }
  }
}

double GradientSum::norm() {
  std::vector<Tensor> owned;
  for (const Parameter& parameter : parameters_.trained()) {
    for (const Slice& slice : parameter.placement.slices) {
      if (slice.owned) owned.push_back(view_of(parameter.gradient, slice.local));
    }
  }
  // The members of a data group now hold the same gradients, so they divide the work.
  const Buffer squares = device_.zeros(DType::kFp32, 1, std::ssize(owned));
  for (int64_t i = mesh_.data.rank(); i < squares.cols; i += mesh_.data.size()) {
    device_.run(op::SumSquares{squares.slice_cols({i, i + 1}), owned[i]});
  }
  std::vector<float> parts = device_.download(squares);
  mesh_.data.host().overlay(parts);
  double total = std::accumulate(parts.begin(), parts.end(), 0.0);
  mesh_.tensor.host().sum(std::span(&total, 1));
  return std::sqrt(total);
}

}  // namespace preftune
