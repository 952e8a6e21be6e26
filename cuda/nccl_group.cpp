#include "cuda/nccl_group.h"

#include <exception>

#include "backend/group_check.h"
#include "base/error.h"
#include "base/log.h"

namespace preftune::cuda {
namespace {

class NcclGroup final : public Group {
 public:
  NcclGroup(Streams& streams, MultiprocessorShare& share, const Rendezvous& rendezvous)
      : streams_(streams),
        share_(share),
        in_background_(rendezvous.in_background),
        rank_(rendezvous.rank),
        size_(rendezvous.size),
        communicator_(rendezvous, in_background_ ? share.for_nccl() : 0) {
    if (in_background_) share_.connected();
    streams_.add(communicator_, rendezvous);
  }

  ~NcclGroup() override {
    // While an error unwinds the stack the other ranks cannot be counted on, and the communicator is aborted.
    const bool clean = streams_.settle() && std::uncaught_exceptions() == 0;
    try {
      if (clean) {
        streams_.call(communicator_, [&] { communicator_.finalize(); });
        communicator_.destroy();
      }
    } catch (const std::exception& error) {
      log_line(error.what());
    }
    streams_.remove(communicator_);
    share_.finished(this);
  }

  void wait_until_connected() {
    streams_.call(communicator_, [] {});
  }

  void start_all_gather(const Tensor& all, const Tensor& mine) override {
    check_parts(all, mine);
    if (!mine.empty()) start([&] { communicator_.all_gather(all, mine, streams_.communication()); });
  }

  void start_reduce_scatter(const Tensor& mine, const Tensor& all) override {
    check_parts(all, mine);
    if (!mine.empty()) start([&] { communicator_.reduce_scatter(mine, all, streams_.communication()); });
  }

  void start_all_reduce(const Tensor& values) override {
    if (values.empty()) return;
    require(values.contiguous(), "a sum over ranks is contiguous");
    start([&] { communicator_.all_reduce(values, streams_.communication()); });
  }

  void start_all_to_all(std::span<const Tensor> received, std::span<const Tensor> sent) override {
    require(std::ssize(received) == size_ && std::ssize(sent) == size_, "an all-to-all has a part for every member");
    if (bytes_for_others(received, rank_) + bytes_for_others(sent, rank_) == 0) return;
    start([&] { communicator_.all_to_all(received, sent, rank_, streams_.communication()); });
  }

  void finish_all() override {
    run_after(streams_.compute(), finished_);
    share_.finished(this);
  }

 private:
  void check_parts(const Tensor& all, const Tensor& mine) const {
    require(all.size() == size_ * mine.size(), "a whole has one part for every member");
    if (mine.empty()) return;
    require(all.contiguous() && mine.contiguous() && all.dtype == mine.dtype,
            "a whole and its part are contiguous, of one type");
  }

  void start(const std::function<void()>& collective) {
    streams_.pace();
    record(operands_ready_, streams_.compute());
    run_after(streams_.communication(), operands_ready_);
    streams_.call(communicator_, collective);
    record(finished_, streams_.communication());
    if (in_background_) share_.started(this);
  }

  Streams& streams_;
  MultiprocessorShare& share_;
  bool in_background_;
  int rank_;
  int size_;
  Event operands_ready_ = make_event();
  Event finished_ = make_event();
  Communicator communicator_;
};

// NCCL connects its peers at the first collective that needs them. It picks its protocol by size, so this checks a
// short message and a long one of each kind.
void check_group(Group& group, Backend& backend, const Rendezvous& rendezvous) {
  for (const int64_t count : {int64_t{1}, ceil_div(kCheckedCollectiveBytes / size_of(DType::kFp32), rendezvous.size)}) {
    check_collectives(group, backend, rendezvous.rank, rendezvous.size, count,
                      "An IOMMU or PCI ACS may be disturbing NCCL's traffic between GPUs: try NCCL_P2P_DISABLE=1, and "
                      "tell the administrator.");
  }
}

}  // namespace

std::unique_ptr<Group> connect_nccl(Backend& backend, Streams& streams, MultiprocessorShare& share,
                                    const Rendezvous& rendezvous) {
  // Connecting makes blocking CUDA calls, which another group's unfinished collective would hold up.
  streams.wait_until_idle();
  auto group = std::make_unique<NcclGroup>(streams, share, rendezvous);
  group->wait_until_connected();
  check_group(*group, backend, rendezvous);
  return group;
}

}  // namespace preftune::cuda
