// NCCL, for non-blocking communicators. A collective reads its input as early as its stream allows, at the call, and
// writes its result as late as it allows. In between, the communicator is "in progress" until the peers have called.
//
// PREFTUNE_EMULATOR_NCCL gives a process a fault. With "hang" its start-up never ends, and with "wrong" its sums are
// wrong. With "stall=N" its Nth collective is launched, and then blocks its stream until ncclCommAbort. "error=N" does
// the same, and a little later reports that the network has failed.
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "base/error.h"
#include "emulator/counts.h"
#include "emulator/exchange.h"
#include "emulator/memory.h"
#include "emulator/runtime.h"
#include "emulator/stall.h"
#include "tensor/tensor.h"

namespace preftune::emulator {
namespace {

constexpr int kPollsUntilError = 100;

enum class Kind : int32_t { kAllReduce, kAllGather, kReduceScatter, kSendsAndReceives };

bool has_fault(std::string_view fault) {
  const char* setting = std::getenv("PREFTUNE_EMULATOR_NCCL");
  return setting != nullptr && setting == fault;
}

void append(Message& message, const void* data, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  message.insert(message.end(), first, first + bytes);
}

// What all members of a collective must agree on. It ends each message.
struct Signature {
  int64_t count = 0;
  int32_t type = 0;
  Kind kind = Kind::kAllReduce;

  bool operator==(const Signature&) const = default;
};

// A call that has begun. Every member gets every member's message, which ends with its signature.
struct Call {
  Call(Signature signature, cudaStream_t stream, const Members& members, Message mine)
      : signature(signature), stream(stream), rank(members.rank), exchange(members, signed_message(std::move(mine))) {}
  virtual ~Call() = default;

  virtual void write_result() const = 0;
  virtual bool members_agree() const {
    for (const Message& message : exchange.messages()) {
      Signature theirs;
      std::memcpy(&theirs, message.data() + message.size() - sizeof theirs, sizeof theirs);
      if (theirs != signature) return false;
    }
    return true;
  }

  Message signed_message(Message message) const {
    append(message, &signature, sizeof signature);
    return message;
  }

  Signature signature;
  cudaStream_t stream;
  int rank;
  Exchange exchange;
};

// What lies between ncclGroupStart and ncclGroupEnd: at most one send to each peer, and one receive from it.
struct PeerParts {
  std::vector<Tensor> sent;
  std::vector<Tensor> received;
};

// A message has the size of each part that is sent, and then the parts.
struct SendsAndReceives final : Call {
  SendsAndReceives(PeerParts transfers, cudaStream_t stream, const Members& members)
      : Call({.kind = Kind::kSendsAndReceives}, stream, members, message_of(transfers.sent)),
        transfers(std::move(transfers)) {}

  static Message message_of(const std::vector<Tensor>& parts) {
    Message message;
    for (const Tensor& part : parts) {
      const int64_t bytes = part.bytes();
      append(message, &bytes, sizeof bytes);
    }
    for (const Tensor& part : parts) append(message, part.data, part.bytes());
    return message;
  }

  std::span<const std::byte> part(size_t from, size_t to) const {
    const Message& message = exchange.messages()[from];
    std::vector<size_t> sizes(transfers.sent.size());
    std::memcpy(sizes.data(), message.data(), sizes.size() * sizeof(size_t));
    const size_t first = std::accumulate(sizes.data(), sizes.data() + to, sizes.size() * sizeof(size_t));
    return std::span(message).subspan(first, sizes[to]);
  }

  bool members_agree() const override {
    if (!Call::members_agree()) return false;
    for (size_t peer = 0; peer < transfers.received.size(); ++peer) {
      if (std::ssize(part(peer, rank)) != transfers.received[peer].bytes()) return false;
    }
    return true;
  }

  void write_result() const override {
    for (size_t peer = 0; peer < transfers.sent.size(); ++peer) {
      const Tensor& sent = transfers.sent[peer];
      require(sent.empty() || std::memcmp(sent.data, part(rank, peer).data(), sent.bytes()) == 0,
              "nothing writes to what is being sent");
      std::ranges::copy(part(peer, rank), transfers.received[peer].row<std::byte>());
    }
  }

  PeerParts transfers;
};

struct Collective final : Call {
  Collective(Signature signature, const Tensor& input, const Tensor& output, cudaStream_t stream,
             const Members& members)
      : Call(signature, stream, members, Message(input.row<std::byte>(), input.row<std::byte>() + input.bytes())),
        input(input),
        output(output) {}

  Tensor input;
  Tensor output;

  // A sum is rounded to its type after each addition, as NCCL's is.
  void add(const std::byte* part) const {
    if (input.dtype == DType::kInt32) {
      const auto* terms = reinterpret_cast<const uint32_t*>(part);
      for (int64_t i = 0; i < input.cols; ++i) output.row<uint32_t>()[i] += terms[i];
      return;
    }
    std::vector<float> sums(input.cols);
    std::vector<float> terms(input.cols);
    convert_on_host(view_of(sums), output);
    convert_on_host(view_of(terms), Tensor::dense(const_cast<std::byte*>(part), input.dtype, 1, input.cols));
    for (int64_t i = 0; i < input.cols; ++i) sums[i] += terms[i];
    convert_on_host(output, view_of(sums));
  }

  void write_result() const override {
    const std::span<const Message> messages = exchange.messages();
    require(std::memcmp(input.data, messages[rank].data(), input.bytes()) == 0,
            "nothing writes to a collective's input while it runs");
    const int64_t part_bytes = input.bytes() / input.rows;
    for (int64_t member = 0; member < std::ssize(messages); ++member) {
      const std::byte* const part = messages[member].data() + (input.rows > 1 ? rank * part_bytes : 0);
      if (member < output.rows) {
        std::memcpy(output.address(member), part, part_bytes);
      } else if (!has_fault("wrong")) {
        add(part);
      }
    }
  }
};

std::string last_refusal;
int64_t collectives_started = 0;
bool stalled = false;

ncclResult_t refused(ncclResult_t status, std::string_view rule) {
  report_refusal(rule);
  last_refusal = rule;
  return status;
}

std::optional<DType> dtype_of(ncclDataType_t type) {
  if (type == ncclFloat32) return DType::kFp32;
  if (type == ncclBfloat16) return DType::kBf16;
  if (type == ncclFloat16) return DType::kFp16;
  if (type == ncclInt32) return DType::kInt32;
  return std::nullopt;
}

}  // namespace
}  // namespace preftune::emulator

using namespace preftune;
using namespace preftune::emulator;

struct ncclComm {
  Members members;
  ncclResult_t state = ncclInProgress;
  bool polled = false;
  bool finalized = false;
  bool never_connects = false;
  int polls_until_error = -1;
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>(false);
  std::shared_ptr<Call> pending;

  ncclResult_t check_usable() const {
    if (state == ncclSuccess && !finalized) return ncclSuccess;
    return refused(ncclInvalidUsage, "a communicator that is in progress, failed or finalized takes no call");
  }

  // The first poll after a call never finds it through.
  void advance() {
    const bool fails_now = polls_until_error == 1;
    if (polls_until_error > 0) --polls_until_error;
    if (fails_now) {
      state = ncclRemoteError;
      last_refusal = "the emulated network has failed";
    }
    if (never_connects) return;
    if (state != ncclInProgress || !std::exchange(polled, true) || (pending && !pending->exchange.finished())) return;
    polled = false;
    state = ncclSuccess;
    if (members.world_ranks.empty()) {
      state = refused(ncclInvalidUsage, "the ranks of a communicator must agree on its size, and differ in rank");
    } else if (pending && !pending->members_agree()) {
      state = refused(ncclInvalidUsage, "all ranks must call the same collective, with the same count and type");
    } else if (pending) {
      enqueue(pending->stream, [collective = pending] { collective->write_result(); });
    }
    pending.reset();
  }

  ncclResult_t start(Kind kind, const void* from, void* to, size_t count, ncclDataType_t type, cudaStream_t stream) {
    if (const ncclResult_t status = check_usable(); status != ncclSuccess) return status;
    const std::optional<DType> dtype = dtype_of(type);
    if (!dtype || count == 0) return refused(ncclInvalidArgument, "this type, or a count of 0, is not emulated");
    const auto buffer = [&](const void* data, bool whole) {
      return Tensor::dense(const_cast<void*>(data), *dtype, whole ? std::ssize(members.world_ranks) : 1,
                           static_cast<int64_t>(count));
    };
    const Tensor input = buffer(from, kind == Kind::kReduceScatter);
    const Tensor output = buffer(to, kind == Kind::kAllGather);
    if (!is_device_range(from, input.bytes()) || !is_device_range(to, output.bytes())) {
      return refused(ncclInvalidArgument, "each buffer of a collective must lie inside one allocation");
    }
    const bool overlap = from < output.address(output.rows) && to < input.address(input.rows);
    const auto own_part = [&](const Tensor& parts) { return parts.address(parts.rows > 1 ? members.rank : 0); };
    if (overlap && own_part(input) != own_part(output)) {
      return refused(ncclInvalidArgument, "buffers that overlap must be exactly in place");
    }
    return launch(std::max(input.bytes(), output.bytes()), stream, [&] {
      return std::make_shared<Collective>(Signature{input.cols, type, kind}, input, output, stream, members);
    });
  }

  // `read_input` runs once the stream has caught up.
  ncclResult_t launch(int64_t bytes, cudaStream_t stream, const std::function<std::shared_ptr<Call>()>& read_input) {
    ++collectives_started;
    ++counts().collectives;
    counts().collective_bytes += bytes;
    const bool fails = has_fault(fmt::format("error={}", collectives_started));
    if (fails) polls_until_error = kPollsUntilError;
    if (fails || has_fault(fmt::format("stall={}", collectives_started))) {
      stalled = true;
      enqueue(stream, [aborted = aborted] {
        if (!*aborted) throw Stall();
      });
    }
    // Later collectives are launched behind that one, and never run.
    if (stalled) return state = ncclInProgress;

    const OpenMemory open;
    drain(stream);
    pending = read_input();
    return state = ncclInProgress;
  }
};

namespace {

struct OpenGroup {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  PeerParts transfers;
};

std::optional<OpenGroup> open_group;

ncclResult_t add_to_group(std::vector<Tensor> PeerParts::* side, const void* data, size_t count, ncclDataType_t type,
                          int peer, ncclComm_t comm, cudaStream_t stream) {
  if (const ncclResult_t status = comm->check_usable(); status != ncclSuccess) return status;
  if (!open_group || (open_group->comm != nullptr && (open_group->comm != comm || open_group->stream != stream)))
    return refused(ncclInvalidUsage, "sends and receives are emulated only in a group, of one communicator and stream");
  const size_t size = comm->members.world_ranks.size();
  if (open_group->comm == nullptr) open_group = {comm, stream, {std::vector<Tensor>(size), std::vector<Tensor>(size)}};
  const std::optional<DType> dtype = dtype_of(type);
  std::vector<Tensor>& parts = open_group->transfers.*side;
  if (!dtype || count == 0 || peer < 0 || std::cmp_greater_equal(peer, size) || !parts[peer].empty())
    return refused(ncclInvalidArgument, "this type, a count of 0, this peer or a second call for it is not emulated");
  parts[peer] = Tensor::dense(const_cast<void*>(data), *dtype, 1, static_cast<int64_t>(count));
  if (is_device_range(data, parts[peer].bytes())) return ncclSuccess;
  return refused(ncclInvalidArgument, "what is sent or received must lie inside one allocation");
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "remote process exited or there was a network error";
  return result == ncclSuccess ? "no error" : "the emulator refused the call";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_refusal.c_str(); }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  const Address address = new_address();
  *uniqueId = {};
  std::memcpy(uniqueId->internal, &address, sizeof address);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config) {
  *comm = nullptr;
  const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
  if (config == nullptr || config->magic != initial.magic || config->blocking != 0) {
    return refused(ncclInvalidArgument, "the settings must start from NCCL_CONFIG_INITIALIZER, and be non-blocking");
  }
  Address address;
  std::memcpy(&address, commId.internal, sizeof address);
  if (address.tag == 0 || rank < 0 || rank >= nranks) {
    return refused(ncclInvalidArgument,
                   "a communicator needs an identifier from ncclGetUniqueId, and a rank inside it");
  }
  counts().capped_communicators += config->maxCTAs != initial.maxCTAs ? 1 : 0;
  *comm = new ncclComm{meet(address, nranks, rank)};
  (*comm)->never_connects = has_fault("hang");
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  if (comm == nullptr) return refused(ncclInvalidArgument, "the communicator is null");
  comm->advance();
  *asyncError = comm->state;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) return refused(ncclInvalidArgument, "only sums are emulated");
  return comm->start(Kind::kAllReduce, sendbuff, recvbuff, count, datatype, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->start(Kind::kAllGather, sendbuff, recvbuff, sendcount, datatype, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) return refused(ncclInvalidArgument, "only sums are emulated");
  return comm->start(Kind::kReduceScatter, sendbuff, recvbuff, recvcount, datatype, stream);
}

ncclResult_t ncclGroupStart() {
  if (open_group) return refused(ncclInvalidUsage, "nested groups are not emulated");
  open_group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group(&PeerParts::sent, sendbuff, count, datatype, peer, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group(&PeerParts::received, recvbuff, count, datatype, peer, comm, stream);
}

// Unlike NCCL's, it needs every member to take part.
ncclResult_t ncclGroupEnd() {
  const std::optional<OpenGroup> group = std::exchange(open_group, std::nullopt);
  if (!group) return refused(ncclInvalidUsage, "a group must have been started");
  if (group->comm == nullptr) return ncclSuccess;
  int64_t bytes = 0;
  for (const Tensor& part : group->transfers.sent) bytes += part.bytes();
  return group->comm->launch(bytes, group->stream, [&] {
    return std::make_shared<SendsAndReceives>(group->transfers, group->stream, group->comm->members);
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (const ncclResult_t status = comm->check_usable(); status != ncclSuccess) return status;
  comm->finalized = true;
  return comm->state = ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->finalized || comm->state != ncclSuccess) {
    return refused(ncclInvalidUsage, "destroying a communicator that is not finalized would block");
  }
  return ncclCommAbort(comm);
}

// It may be called from any thread, so it makes no MPI call.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  *comm->aborted = true;
  delete comm;
  return ncclSuccess;
}
