#include "parallel/timed_group.h"

#include <optional>
#include <utility>

namespace preftune::parallel {
namespace {

class TimedGroup final : public Group {
 public:
  TimedGroup(std::unique_ptr<Group> group, std::string name, const Communicator& members, Meter& meter, bool is_queued)
      : group_(std::move(group)), name_(std::move(name)), members_(members), meter_(meter), is_queued_(is_queued) {}

  void start_all_reduce(const Tensor& values) override {
    const Timers::Wait wait = start("all_reduce", in_ring(2 * values.bytes()));
    group_->start_all_reduce(values);
  }
  void start_all_gather(const Tensor& all, const Tensor& mine) override {
    const Timers::Wait wait = start("all_gather", in_ring(all.bytes()));
    group_->start_all_gather(all, mine);
  }
  void start_reduce_scatter(const Tensor& mine, const Tensor& all) override {
    const Timers::Wait wait = start("reduce_scatter", in_ring(all.bytes()));
    group_->start_reduce_scatter(mine, all);
  }
  void start_all_to_all(std::span<const Tensor> received, std::span<const Tensor> sent) override {
    const Timers::Wait wait = start("all_to_all", static_cast<double>(bytes_for_others(sent, members_.rank())));
    group_->start_all_to_all(received, sent);
  }

  // The wait is put down to the collective that was started last.
  void finish_all() override {
    const std::optional<Timers::Call> last = std::exchange(last_, {});
    if (!last) return group_->finish_all();
    const Timers::Call call = meter_.timers().resume(*last);
    const Timers::Wait wait = on_host(call);
    if (is_queued_) meter_.begin_on_timeline(call);
    group_->finish_all();
    if (is_queued_) meter_.end();
  }

 private:
  Timers::Wait on_host(const Timers::Call& call) const { return {is_queued_ ? nullptr : &meter_.timers(), call}; }

  double in_ring(int64_t whole) const { return ring_bytes(whole, members_.size()); }

  Timers::Wait start(std::string_view kind, double bytes_sent) {
    return on_host(last_.emplace(meter_.timers().count_collective(name_, kind, true, bytes_sent)));
  }

  std::unique_ptr<Group> group_;
  std::string name_;
  const Communicator& members_;
  Meter& meter_;
  bool is_queued_;
  std::optional<Timers::Call> last_;
};

}  // namespace

std::unique_ptr<Group> timed_group(std::unique_ptr<Group> group, std::string name, const Communicator& members,
                                   Meter& meter, bool is_queued) {
  return std::make_unique<TimedGroup>(std::move(group), std::move(name), members, meter, is_queued);
}

}  // namespace preftune::parallel
