#include "report/chrome_trace.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/log.h"
#include "base/timer.h"
#include "checkpoint/run_files.h"
#include "io/digest.h"

namespace preftune::report {
namespace {

// One moment on this rank's clock, the same on all ranks: the end of the quickest of some small collectives, which no
// rank leaves before all have entered. So two nodes differ by less than that one took. A node's ranks share a clock.
double common_moment(const parallel::World& world) {
  constexpr int kTries = 8;
  double moment = 0;
  double quickest = std::numeric_limits<double>::infinity();
  for (int i = 0; i < kTries; ++i) {
    const double entered = now_seconds();
    world.all().max(0);
    const double left = now_seconds();
    std::array took{left - entered};
    world.all().max(took);
    if (took[0] < quickest) moment = left;
    quickest = std::min(quickest, took[0]);
  }
  world.node().broadcast(std::as_writable_bytes(std::span(&moment, 1)));
  return moment;
}

// Each event is a line that begins with a comma. Timers' names need no escapes.
std::string trace_lines(const parallel::World& world, const Timers::Trace& trace, double origin) {
  const int rank = world.rank();
  std::string text;
  const auto describe = [&](const char* what, int lane, const nlohmann::ordered_json& arguments) {
    const nlohmann::ordered_json event{{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", lane}, {"args", arguments}};
    text += fmt::format(",\n{}", event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  };
  describe("process_name", 0, {{"name", fmt::format("rank {} ({})", rank, world.hosts()[rank])}});
  describe("process_sort_index", 0, {{"sort_index", rank}});
  describe("thread_name", 0, {{"name", "host"}});
  bool has_device = false;
  for (const auto& [call, stretch] : trace.events) {
    const Timer& timer = *call.timer;
    constexpr std::array kCategories{"phase", "operation", "collective"};
    // Both ends are rounded alike, so events that nest or follow one another still do.
    const auto nanoseconds = [&](double time) { return std::round((time - origin) * 1e9); };
    const double start = nanoseconds(stretch.start);
    text += fmt::format(
        ",\n"
        R"({{"ph":"X","cat":"{}","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f})",
        kCategories.at(static_cast<size_t>(timer.kind)), timer.name, rank, stretch.on_device ? 1 : 0, start / 1e3,
        (nanoseconds(stretch.start + stretch.seconds) - start) / 1e3);
    if (timer.kind == Timer::Kind::kOperation)
      text += fmt::format(R"(,"args":{{"flops":{:.0f},"bytes":{:.0f}}})", call.flops, call.bytes);
    if (timer.kind == Timer::Kind::kCollective)
      text += fmt::format(R"(,"args":{{"group":"{}","bytes_sent":{:.0f}}})", timer.group, call.bytes);
    text += '}';
    has_device |= stretch.on_device;
  }
  if (has_device) describe("thread_name", 1, {{"name", "GPU"}});
  return text;
}

}  // namespace

std::string write_chrome_trace(const parallel::World& world, const Timers::Trace& trace, double start,
                               const std::filesystem::path& file) {
  const double moment = common_moment(world);
  std::array earliest{moment - start};
  world.all().max(earliest);

  const std::filesystem::path partial = file.string() + ".partial";
  std::ofstream out;
  std::string text;
  world.run_and_agree([&] {
    text = trace_lines(world, trace, moment - earliest[0]);
    if (!world.is_first()) return;
    out.open(partial);
    out << R"({"displayTimeUnit":"ms","traceEvents":[)" << std::string_view(text).substr(1);
  });
  for (int rank = 1; rank < world.size(); ++rank) {
    const std::string lines = world.all().send_to_first(rank == world.rank() ? std::exchange(text, {}) : "", rank);
    world.on_first_rank([&] { out << lines; });
  }
  std::string fault;
  world.on_first_rank([&] {
    out << "\n]" << std::flush;
    if (out) out << checkpoint::report_ending(io::sha256(io::File(partial, io::File::Mode::kRead)));
    out.close();
    std::error_code failure;
    if (out) checkpoint::clear_way_for_report(file);
    if (out) std::filesystem::rename(partial, file, failure);
    if (out && !failure) return;
    fault = failure ? failure.message() : last_system_error();
    std::filesystem::remove(partial, failure);
  });
  return fault;
}

}  // namespace preftune::report
