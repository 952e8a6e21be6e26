#include "cuda/nccl_group.h"

#include <algorithm>
#include <exception>
#include <vector>

#include "base/error.h"
#include "base/log.h"

namespace preftune::cuda {
namespace {

class NcclGroup final : public Group {
 public:
  NcclGroup(Streams& streams, const Rendezvous& rendezvous)
      : streams_(streams), size_(rendezvous.size), communicator_(rendezvous) {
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

  void finish_all() override { run_after(streams_.compute(), finished_); }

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
  }

  Streams& streams_;
  int size_;
  Event operands_ready_ = make_event();
  Event finished_ = make_event();
  Communicator communicator_;
};

// NCCL connects its peers, and takes its buffers, at the first collective that needs them. It picks its protocol by
// size, so this sends a short message and a long one of each kind.
void warm_up(Group& group, Backend& backend, const Rendezvous& rendezvous) {
  const int64_t size = rendezvous.size;
  const int64_t rank = rendezvous.rank;
  const int64_t longest = ceil_div(int64_t{1} << 20, size);
  const int64_t bytes = (size + 1) * longest * size_of(DType::kInt32);
  const auto release = [&](void* memory) { backend.release(memory, bytes); };
  const std::unique_ptr<void, decltype(release)> memory(backend.allocate(bytes), release);
  if (!memory) throw Error("{} has no memory left for testing NCCL. Is another process using it?", backend.info().name);

  for (const int64_t count : {int64_t{1}, longest}) {
    const Tensor both = Tensor::dense(memory.get(), DType::kInt32, size + 1, count);
    const Tensor all = both.slice_rows({0, size});
    const Tensor mine = both.slice_rows({size, size + 1});
    backend.upload(mine, view_of(std::vector<int32_t>(count, rendezvous.rank + 1)));
    group.all_gather(all, mine);
    group.all_reduce(mine);
    group.start_reduce_scatter(all.slice_rows({rank, rank + 1}), all);
    group.finish_all();
    group.all_gather(all, all.slice_rows({rank, rank + 1}));

    std::vector<int32_t> result(both.size());
    backend.download(view_of(result), both.flat());
    for (int64_t i = 0; i < both.size(); ++i) {
      const int64_t row = i / count;
      if (result[i] == (row < size ? size * (row + 1) : size * (size + 1) / 2)) continue;
      throw Error(
          "NCCL gave a wrong result in a test among {} ranks, on {}. An IOMMU or PCI ACS may be disturbing the traffic "
          "between GPUs: try NCCL_P2P_DISABLE=1, and tell the administrator.",
          size, backend.info().name);
    }
  }
}

}  // namespace

std::unique_ptr<Group> connect_nccl(Backend& backend, Streams& streams, const Rendezvous& rendezvous) {
  // Connecting makes blocking CUDA calls, which another group's unfinished collective would hold up.
  streams.wait_until_idle();
  auto group = std::make_unique<NcclGroup>(streams, rendezvous);
  group->wait_until_connected();
  warm_up(*group, backend, rendezvous);
  return group;
}

}  // namespace preftune::cuda
