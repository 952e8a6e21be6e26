// Collectives over device tensors, carried by MPI. It serves CPUs, and GPUs that several ranks share.
#pragma once

#include <vector>

#include "backend/device.h"
#include "backend/group.h"
#include "parallel/communicator.h"

namespace preftune::parallel {

class MpiGroup final : public Group {
 public:
  MpiGroup(const Communicator& members, Device& device) : members_(members), device_(device) {}
  ~MpiGroup() override {
    if (!pending_.empty()) members_.watchdog().leave_mpi_alone();
  }

  void start_all_reduce(const Tensor& values) override;
  void start_all_gather(const Tensor& all, const Tensor& mine) override;
  void start_reduce_scatter(const Tensor& mine, const Tensor& all) override;
  void start_all_to_all(std::span<const Tensor> received, std::span<const Tensor> sent) override;
  void finish_all() override;

 private:
  bool on_host() const { return device_.backend().info().host_memory; }
  void convert(const Tensor& to, const Tensor& from);
  Tensor readable(const Tensor& piece);
  void copy_unless_same(const Tensor& to, const Tensor& from);
  void store(const Tensor& piece, const Tensor& sums);
  void sum_from_members(const Tensor& mine, const Tensor& parts);

  const Communicator& members_;
  Device& device_;
  std::vector<MPI_Request> pending_;
  std::vector<float> sums_, terms_;
  std::vector<std::byte> staged_, received_;
};

}  // namespace preftune::parallel
