#include "doctor/collectives.h"

#include <algorithm>
#include <array>

#include "backend/group_check.h"
#include "base/log.h"
#include "base/timer.h"
#include "base/timers.h"

namespace preftune::doctor {
namespace {

constexpr std::array<int64_t, 4> kBytes{1 << 10, 64 << 10, 4 << 20, 256 << 20};
constexpr int64_t kMostBytesOnAHost = 4 << 20;
// Each size is 64 times the one before, so a slow link skips the last.
constexpr double kSlowSeconds = 0.004;
constexpr double kSecondsOfTiming = 0.02;
constexpr double kMostRepeats = 20;
// NCCL takes buffers for every pair of members, and a context group has no more ranks than a model has heads.
constexpr int kMostInAllToAll = 128;

double seconds_for(const parallel::Axis& group, Backend& backend, const std::function<void()>& collective) {
  const auto slowest = [&](int repeats) {
    group.host().wait_for_all();
    const Stopwatch stopwatch;
    for (int i = 0; i < repeats; ++i) {
      collective();
      group.device().finish_all();
    }
    backend.synchronize();
    double seconds = stopwatch.seconds() / repeats;
    group.host().max(std::span(&seconds, 1));
    return seconds;
  };
  return slowest(static_cast<int>(std::clamp(kSecondsOfTiming / slowest(1), 1.0, kMostRepeats)));
}

}  // namespace

std::string time_collectives(const parallel::Axis& group, Device& device) {
  Backend& backend = device.backend();
  Group& members = group.device();
  const int size = group.size();
  std::string table = fmt::format("  {:>10}{:>28}{:>28}{:>28}", "size", "all-reduce", "all-gather", "reduce-scatter");
  const bool exchanges = size <= kMostInAllToAll;
  if (exchanges) table += fmt::format("{:>28}", "all-to-all");
  double longest = 0;
  for (const int64_t bytes : kBytes) {
    if (bytes > kMostBytesOnAHost && (backend.info().host_memory || longest > kSlowSeconds)) break;
    const int64_t count = ceil_div(bytes / size_of(DType::kFp32), int64_t{size});
    if (bytes <= kMostBytesOnAHost) {
      constexpr const char* kRemedy = "Try other collectives, or fewer hosts, to find the link at fault.";
      check_collectives(members, backend, group.rank(), size, count, kRemedy);
      if (exchanges) check_all_to_all(members, backend, group.rank(), size, count, kRemedy);
    }
    const Buffer all = device.zeros(DType::kFp32, size, count);
    const Tensor mine = all.slice_rows({group.rank(), group.rank() + 1});
    table += fmt::format("\n  {:>10}", format_bytes(bytes));
    // Bus bandwidth, as in nccl-tests: in a ring each link carries (n - 1) / n of the data, twice for an all-reduce.
    const auto time = [&](int passes, const std::function<void()>& collective) {
      const double seconds = seconds_for(group, backend, collective);
      longest = std::max(longest, seconds);
      const double carried = ring_bytes(passes * all.bytes(), size);
      table += fmt::format("{:>12.1f} us{:>8.2f} GB/s", 1e6 * seconds, 1e-9 * carried / seconds);
    };
    time(2, [&] { members.start_all_reduce(all); });
    time(1, [&] { members.start_all_gather(all, mine); });
    time(1, [&] { members.start_reduce_scatter(mine, all); });
    if (!exchanges) continue;
    const Buffer received = device.empty(DType::kFp32, size, count);
    time(1, [&] { members.start_all_to_all(part_for_each_row(received), part_for_each_row(all)); });
  }
  return table;
}

}  // namespace preftune::doctor
