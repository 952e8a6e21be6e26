#include "parallel/mpi_group.h"

namespace preftune {
namespace {

std::span<float> floats_of(const Tensor& host) { return {host.row<float>(), static_cast<size_t>(host.size())}; }

}  // namespace

void MpiGroup::all_reduce(const Tensor& values) {
  if (members_.size() == 1 || values.empty()) return;
  if (values.dtype != DType::kFp32) {  // MPI has no 16-bit floating-point type.
    const Buffer wide = device_.empty(DType::kFp32, values.rows, values.cols);
    device_.run(op::Copy{wide, values});
    all_reduce(wide);
    device_.run(op::Copy{values, wide});
  } else if (device_.backend().info().host_memory) {
    members_.sum(floats_of(values));
  } else {
    std::vector<float> host = device_.download(values);
    members_.sum(std::span(host));
    device_.backend().upload(values.flat(), view_of(host));
  }
}

void MpiGroup::all_gather(const Tensor& all, const Tensor& mine) {
  if (members_.size() == 1) {
    device_.run(op::Copy{all.flat(), mine.flat()});
    return;
  }
  std::vector<std::byte> host_mine(mine.bytes());
  std::vector<std::byte> host_all(all.bytes());
  device_.backend().download(Tensor::dense(host_mine.data(), mine.dtype, mine.rows, mine.cols), mine);
  members_.all_gather(host_all, host_mine);
  device_.backend().upload(all, Tensor::dense(host_all.data(), all.dtype, all.rows, all.cols));
}

void MpiGroup::start_all_reduce(const Tensor& values) {
  if (values.dtype == DType::kFp32 && device_.backend().info().host_memory) {
    members_.start_sum(floats_of(values), pending_);
  } else {
    all_reduce(values);
  }
}

void MpiGroup::finish_all() { members_.wait(pending_, "an all-reduce"); }

}  // namespace preftune
