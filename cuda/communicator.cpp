#include "cuda/communicator.h"

#include <span>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "cuda/nccl_defaults.h"

namespace preftune::cuda {
namespace {

ncclDataType_t nccl_type(DType dtype) {
  if (dtype == DType::kFp32) return ncclFloat32;
  if (dtype == DType::kInt32) return ncclInt32;
  return dtype == DType::kBf16 ? ncclBfloat16 : ncclFloat16;
}

const char* remedy(ncclResult_t status) {
  switch (status) {
    case ncclInvalidUsage:
      return "Each rank needs a GPU of its own; to share one, set collectives: mpi.";
    case ncclUnhandledCudaError:
      return "Let each rank see all of its node's GPUs (in Slurm, --gpus-per-node and not --gpus-per-task), and check "
             "that this NCCL suits the driver. In a container or a virtual machine, try NCCL_CUMEM_HOST_ENABLE=0.";
    case ncclRemoteError:
      return "Another rank has ended, or the network has failed: look for that rank's message.";
    default:
      return "Across nodes, name the network interface in NCCL_SOCKET_IFNAME. Inside a node, give /dev/shm 1 GiB or "
             "more, or try NCCL_P2P_DISABLE=1.";
  }
}

}  // namespace

Communicator::Communicator(const Rendezvous& rendezvous, int most_blocks) {
  set_nccl_defaults();
  ncclUniqueId id{};
  if (rendezvous.rank == 0) check(ncclGetUniqueId(&id));
  rendezvous.broadcast(std::as_writable_bytes(std::span(id.internal)));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  if (most_blocks > 0) config.maxCTAs = most_blocks;
  try {
    check(ncclCommInitRankConfig(&handle_, rendezvous.size, id, rendezvous.rank, &config));
  } catch (...) {
    abort();
    throw;
  }
}

void Communicator::check(ncclResult_t status) const {
  if (status == ncclSuccess || status == ncclInProgress) return;
  std::string_view detail = ncclGetLastError(handle_);
  detail = detail.substr(0, detail.find_last_not_of(" .\n") + 1);
  throw Error("{} failed: {}{}{}. {} NCCL_DEBUG=WARN prints more.", activity_, ncclGetErrorString(status),
              detail.empty() ? "" : ": ", detail, remedy(status));
}

bool Communicator::ready() const {
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(handle_, &state));
  check(state);
  return state == ncclSuccess;
}

void Communicator::all_reduce(const Tensor& values, cudaStream_t stream) {
  activity_ = "an NCCL all-reduce";
  check(ncclAllReduce(values.data, values.data, values.size(), nccl_type(values.dtype), ncclSum, handle_, stream));
}

void Communicator::all_gather(const Tensor& all, const Tensor& mine, cudaStream_t stream) {
  activity_ = "an NCCL all-gather";
  check(ncclAllGather(mine.data, all.data, mine.size(), nccl_type(mine.dtype), handle_, stream));
}

void Communicator::reduce_scatter(const Tensor& mine, const Tensor& all, cudaStream_t stream) {
  activity_ = "an NCCL reduce-scatter";
  check(ncclReduceScatter(all.data, mine.data, mine.size(), nccl_type(mine.dtype), ncclSum, handle_, stream));
}

// NCCL's own all-to-all takes only equal parts. A group of sends and receives is one launch, and cannot deadlock.
void Communicator::all_to_all(std::span<const Tensor> received, std::span<const Tensor> sent, int rank,
                              cudaStream_t stream) {
  activity_ = "an NCCL all-to-all";
  check(ncclGroupStart());
  for (int peer = 0; peer < std::ssize(sent); ++peer) {
    const Tensor& out = sent[peer];
    const Tensor& in = received[peer];
    if (peer == rank) continue;
    if (!out.empty()) check(ncclSend(out.data, out.size(), nccl_type(out.dtype), peer, handle_, stream));
    if (!in.empty()) check(ncclRecv(in.data, in.size(), nccl_type(in.dtype), peer, handle_, stream));
  }
  check(ncclGroupEnd());
}

void Communicator::finalize() {
  activity_ = "NCCL's shut-down";
  check(ncclCommFinalize(handle_));
}

void Communicator::destroy() { check(ncclCommDestroy(std::exchange(handle_, nullptr))); }

void Communicator::abort() noexcept {
  // This is the last resort already, so there is nothing to do about its status.
  if (handle_ != nullptr) static_cast<void>(ncclCommAbort(std::exchange(handle_, nullptr)));
}

}  // namespace preftune::cuda
