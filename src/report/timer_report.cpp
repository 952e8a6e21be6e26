#include "report/timer_report.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "checkpoint/run_files.h"
#include "io/digest.h"

namespace preftune::report {
namespace {

constexpr int kTimersFormat = 1;
constexpr std::array kFigures{
    &Timer::calls,        &Timer::seconds,          &Timer::flops, &Timer::bytes, &Timer::inclusive_seconds,
    &Timer::wait_seconds, &Timer::operation_seconds};

double per_second(double amount, double seconds) { return seconds > 0 ? amount / seconds : 0; }

}  // namespace

std::string serialize_timers(const std::vector<Timer>& timers) {
  nlohmann::ordered_json list = nlohmann::ordered_json::array();
  for (const Timer& timer : timers) {
    std::vector<double> figures;
    figures.reserve(kFigures.size());
    for (const auto figure : kFigures) figures.push_back(timer.*figure);
    list.push_back({static_cast<int>(timer.kind), timer.name, timer.group, timer.of_tensors, figures});
  }
  return list.dump();
}

TimerReport::TimerReport(const std::vector<std::string>& ranks, const TimedJob& job)
    : job_(job), wall_{.ranks = std::vector<Timer>(ranks.size())} {
  std::map<std::tuple<Timer::Kind, std::string, std::string, bool>, Row> rows;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const nlohmann::ordered_json& entry : nlohmann::ordered_json::parse(ranks[rank])) {
      const Timer names{static_cast<Timer::Kind>(entry.at(0).get<int>()), entry.at(1), entry.at(2), entry.at(3)};
      Row& row = rows[{names.kind, names.group, names.name, names.of_tensors}];
      row.names = names;
      row.ranks.resize(ranks.size());
      for (size_t i = 0; i < kFigures.size(); ++i) row.ranks[rank].*kFigures[i] = entry.at(4).at(i);
      if (names.kind == Timer::Kind::kPhase) wall_.ranks[rank].seconds += row.ranks[rank].seconds;
    }
  }
  for (auto& [key, row] : rows) rows_.push_back(std::move(row));
}

TimerReport::Spread TimerReport::Row::of(double Timer::* figure) const {
  Spread spread{ranks.front().*figure, 0, ranks.front().*figure};
  for (const Timer& timer : ranks) {
    spread = {std::min(spread.min, timer.*figure), spread.mean + timer.*figure, std::max(spread.max, timer.*figure)};
  }
  spread.mean = std::clamp(spread.mean / static_cast<double>(ranks.size()), spread.min, spread.max);
  return spread;
}

std::string TimerReport::json() const {
  using Object = nlohmann::ordered_json;
  const auto spread_of = [](const Row& row, double Timer::* figure) {
    const Spread spread = row.of(figure);
    return Object{{"min", spread.min}, {"mean", spread.mean}, {"max", spread.max}};
  };
  Object all{{"format", kTimersFormat},
             {"ranks", wall_.ranks.size()},
             {"device", job_.on_gpus ? "cuda" : "cpu"},
             {"finished", job_.finished},
             {"steps", job_.steps},
             {"peak_flops", job_.peak_flops},
             {"wall_seconds", spread_of(wall_, &Timer::seconds)},
             {"phases", Object::array()},
             {"operations", Object::array()},
             {"collectives", Object::array()}};
  for (const Row& row : rows_) {
    const Timer& names = row.names;
    Object entry;
    const auto add = [&](const char* key, double Timer::* figure, bool is_known = true) {
      entry[key] = is_known ? spread_of(row, figure) : Object();
    };
    if (names.kind == Timer::Kind::kCollective) {
      entry = {{"group", names.group}, {"kind", names.name}, {"memory", names.of_tensors ? "device" : "host"}};
      add("calls", &Timer::calls);
      add("wait_seconds", &Timer::seconds);
      add("bytes_sent", &Timer::bytes);
      all["collectives"].push_back(entry);
      continue;
    }
    entry["name"] = names.name;
    add("calls", &Timer::calls);
    add("seconds", &Timer::seconds, names.kind == Timer::Kind::kPhase || job_.times_operations);
    add("flops", &Timer::flops);
    if (names.kind == Timer::Kind::kOperation) {
      add("bytes", &Timer::bytes);
      all["operations"].push_back(entry);
      continue;
    }
    add("inclusive_seconds", &Timer::inclusive_seconds);
    add("wait_seconds", &Timer::wait_seconds);
    add("operation_seconds", &Timer::operation_seconds, job_.times_operations);
    all["phases"].push_back(entry);
  }
  std::string text = all.dump(1);
  text.erase(text.rfind("\n}"));
  return text + checkpoint::report_ending(io::sha256(text));
}

std::vector<const TimerReport::Row*> TimerReport::longest(Timer::Kind kind, size_t most) const {
  std::multimap<double, const Row*> by_time;
  for (const Row& row : rows_) {
    if (row.names.kind == kind) by_time.emplace(-row.of(&Timer::seconds).mean, &row);
  }
  std::vector<const Row*> rows;
  for (const auto& [time, row] : by_time) {
    if (rows.size() < most) rows.push_back(row);
  }
  return rows;
}

std::vector<std::string> TimerReport::table() const {
  const double wall = wall_.of(&Timer::seconds).mean;
  std::vector<std::string> lines;
  const auto section = [&](Timer::Kind kind, size_t most, const char* title, const std::string& last_title,
                           const std::function<std::string(const Row&)>& last_column) {
    const std::vector<const Row*> rows = longest(kind, most);
    if (rows.empty()) return;
    lines.push_back(fmt::format("{:<40}{:>10}{:>10}{:>10}{:>10}{:>7}{:>18}", title, "calls", "min s", "mean s", "max s",
                                "share", last_title));
    for (const Row* row : rows) {
      const Timer& names = row->names;
      const std::string name = names.group.empty()
                                   ? names.name
                                   : fmt::format("{}{}, {}", names.of_tensors ? "" : "host ", names.name, names.group);
      const Spread seconds = row->of(&Timer::seconds);
      lines.push_back(fmt::format("  {:<38.38}{:>10}{:>10.3f}{:>10.3f}{:>10.3f}{:>6.1f}%{:>18}", name,
                                  format_count(std::llround(row->of(&Timer::calls).mean)), seconds.min, seconds.mean,
                                  seconds.max, 100 * per_second(seconds.mean, wall), last_column(*row)));
    }
  };
  section(Timer::Kind::kPhase, 8, job_.on_gpus ? "phase (exclusive, on the host)" : "phase (exclusive)", "wait s",
          [](const Row& row) { return fmt::format("{:.3f}", row.of(&Timer::wait_seconds).mean); });
  section(Timer::Kind::kOperation, job_.times_operations ? 6 : 0, "operation", "rate", [](const Row& row) {
    const bool multiplies = row.of(&Timer::flops).mean > 0;
    const double amount = row.of(multiplies ? &Timer::flops : &Timer::bytes).mean;
    return fmt::format("{:.1f} {}", per_second(amount / 1e9, row.of(&Timer::seconds).mean),
                       multiplies ? "GFLOP/s" : "GB/s");
  });
  section(Timer::Kind::kCollective, 4, "wait in a collective", "sent",
          [](const Row& row) { return format_bytes(std::llround(row.of(&Timer::bytes).mean)); });
  return lines;
}

}  // namespace preftune::report
