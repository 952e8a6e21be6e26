// The owner of a non-blocking NCCL communicator. No call waits for another rank: the caller polls ready().
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include "backend/group.h"
#include "tensor/tensor.h"

namespace preftune::cuda {

class Communicator {
 public:
  // Shares the first rank's identifier, and starts to connect.
  // Its kernels have at most so many blocks, or with 0 as many as NCCL likes.
  Communicator(const Rendezvous& rendezvous, int most_blocks);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { abort(); }

  // Whether the last call is through. Until then no other may be made, and a collective may not be on its stream yet.
  // Throws Error once the communicator has failed.
  bool ready() const;

  void all_reduce(const Tensor& values, cudaStream_t stream);
  void all_gather(const Tensor& all, const Tensor& mine, cudaStream_t stream);
  void reduce_scatter(const Tensor& mine, const Tensor& all, cudaStream_t stream);
  void all_to_all(std::span<const Tensor> received, std::span<const Tensor> sent, int rank, cudaStream_t stream);

  // A clean end is finalize(), ready() and then destroy().
  void finalize();
  void destroy();

  // Stops this communicator's kernels, even if they wait for another rank, and waits until they have left the GPU.
  void abort() noexcept;

  // The last call, for messages.
  const char* activity() const { return activity_; }

 private:
  void check(ncclResult_t status) const;

  ncclComm_t handle_ = nullptr;
  const char* activity_ = "NCCL's start-up";
};

}  // namespace preftune::cuda
