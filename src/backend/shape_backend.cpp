#include "backend/shape_backend.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "base/timers.h"

namespace preftune::inline backend {
namespace {

constexpr int64_t kDeviceAddresses = int64_t{1} << 56;
constexpr int64_t kPinnedAddresses = int64_t{1} << 60;
// Of the rate of plain matrix products.
constexpr double kAttentionEfficiency = 0.5;
// A collective's kernels take multiprocessors from the products beside them. They need fewer to fill a slower link.
constexpr double kLostBesideACollective = 0.5;
constexpr double kBytesPerSecondOfNvlink = 3e11;

}  // namespace

// A ring: each member sends all parts but its own, once to gather or to scatter, and twice to do both.
class ShapeBackend::ShapeGroup final : public Group {
 public:
  ShapeGroup(ShapeBackend& backend, int size, const Link& link, double& sent)
      : backend_(backend), size_(size), link_(link), sent_(sent) {}

  void start_all_reduce(const Tensor& values) override { send(values.bytes(), 2); }
  void start_all_gather(const Tensor& all, const Tensor&) override { send(all.bytes()); }
  void start_reduce_scatter(const Tensor&, const Tensor& all) override { send(all.bytes()); }
  // What a member receives stands for what it sends, since the first has the largest share of heads.
  void start_all_to_all(std::span<const Tensor> received, std::span<const Tensor>) override {
    send_bytes(static_cast<double>(bytes_for_others(received, 0)));
  }
  void finish_all() override { backend_.clock_ = std::max(backend_.clock_, over_); }

 private:
  void send(int64_t whole, int rounds = 1) {
    if (size_ == 1 || whole == 0) return;
    backend_.largest_collective_ = std::max(backend_.largest_collective_, whole);
    send_bytes(ring_bytes(rounds * whole, size_));
  }

  void send_bytes(double bytes) {
    sent_ += bytes;
    over_ = backend_.wire_clock_ = std::max(backend_.clock_, backend_.wire_clock_) +
                                   link_.latency_seconds * std::log2(size_) + bytes / link_.bytes_per_second;
    if (!link_.overlaps) return finish_all();
    backend_.clock_ += bytes / std::max(link_.bytes_per_second, kBytesPerSecondOfNvlink) * kLostBesideACollective;
  }

  ShapeBackend& backend_;
  int size_;
  Link link_;
  double& sent_;
  double over_ = 0;
};

std::unique_ptr<Group> ShapeBackend::simulated_group(int size, const Link& link, double& sent) {
  return std::make_unique<ShapeGroup>(*this, size, link, sent);
}

void* ShapeBackend::allocate(int64_t bytes) {
  return std::bit_cast<void*>(kDeviceAddresses + std::exchange(allocated_, allocated_ + bytes));
}

void* ShapeBackend::allocate_pinned(int64_t bytes) {
  return std::bit_cast<void*>(kPinnedAddresses + std::exchange(allocated_, allocated_ + bytes));
}

void ShapeBackend::download(const Tensor& host, const Tensor&) {
  for (int64_t row = 0; row < host.rows && host.cols > 0; ++row)
    std::fill_n(host.row<uint8_t>(row), host.cols * size_of(host.dtype), 0);
  clock_ += 4 * rates_.launch_seconds;  // The queue runs dry.
}

void ShapeBackend::start_transfer(const Tensor& to, const Tensor& from) {
  if (!info_.gpu) return run(op::Copy{to, from});
  bus_clock_ = std::max(clock_, bus_clock_) + static_cast<double>(to.bytes()) / rates_.bus;
}

void ShapeBackend::finish_transfers() { clock_ = std::max(clock_, bus_clock_); }

void ShapeBackend::spend(const Cost& cost, double flops_per_second) {
  double seconds = 0;
  for (const Cost::Traffic& traffic : cost.traffic) {
    const bool pinned = std::bit_cast<int64_t>(traffic.memory) >= kPinnedAddresses;
    seconds += static_cast<double>(traffic.bytes) / (pinned ? rates_.bus : rates_.memory);
  }
  if (seconds == 0) return;
  clock_ += rates_.launch_seconds + std::max(seconds, flops_per_second > 0 ? cost.flops / flops_per_second : 0);
}

double ShapeBackend::attention_rate(const op::Attention& attention) {
  return kAttentionEfficiency * peak_flops(attention.q.dtype);
}

// The chunked form computes about twice the FLOPs that count, in tiles as small as attention's.
double ShapeBackend::delta_rule_rate(const op::DeltaRule& rule) {
  return kAttentionEfficiency / 2 * peak_flops(rule.q.dtype);
}

}  // namespace preftune::inline backend
