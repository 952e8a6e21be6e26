#include "parallel/verdict.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "parallel/hosts.h"

namespace preftune::parallel {
namespace {

// On a busy host a healthy rank may be this late with a sign of life, however short the timeout.
constexpr double kShortestSilence = 2;
constexpr double kTimeoutsForAFlush = 10;
constexpr size_t kMostGroupsNamed = 6;

using Reports = std::vector<const RankReport*>;

bool waits_for_ranks(const RankReport& report) {
  return report.activity == Activity::kCollective || report.activity == Activity::kMeeting;
}

bool is_overdue(const RankReport& report, double timeout) {
  const double patience = std::max(timeout, kShortestSilence);
  if (report.activity == Activity::kLeft) return false;
  if (report.age >= patience) return true;
  if (report.activity == Activity::kBlocked) return report.seconds >= patience;
  if (report.activity == Activity::kFlushing) return report.seconds >= kTimeoutsForAFlush * patience;
  return (report.activity == Activity::kOnGpu || report.activity == Activity::kCollective) && report.seconds >= timeout;
}

// A rank may have stopped a little after the others began to wait, so this takes less than the timeout.
bool is_silent(const RankReport& report, double timeout) {
  return report.activity != Activity::kLeft && report.age >= std::max(timeout / 3, kShortestSilence / 2);
}

std::string while_in(const RankReport& report) { return report.phase.empty() ? "" : " (" + report.phase + ")"; }

std::string state_of(const RankReport& report, double timeout) {
  if (is_silent(report, timeout)) return "no sign of life: stopped, dead or cut off";
  if (waits_for_ranks(report)) return "waiting in " + report.what + while_in(report);
  if (report.activity == Activity::kOnGpu) return "waiting for its GPU" + while_in(report);
  if (report.activity == Activity::kWorking) return "still working" + while_in(report);
  return "stuck " + report.what + while_in(report);
}

// Ranks in the same state are named together.
std::string describe(Reports reports, std::span<const std::string> hosts, double timeout) {
  std::string text;
  for (size_t named = 0; !reports.empty() && named < kMostGroupsNamed; ++named) {
    const std::string state = state_of(*reports.front(), timeout);
    std::vector<int> alike;
    std::erase_if(reports, [&](const RankReport* report) {
      if (state_of(*report, timeout) != state) return false;
      alike.push_back(report->rank);
      return true;
    });
    text += fmt::format("{}{}, {}", named == 0 ? "" : "; ", name_ranks(alike, hosts), state);
  }
  return reports.empty() ? text : fmt::format("{}; and {} more", text, reports.size());
}

Reports those(std::span<const RankReport> reports, const std::function<bool(const RankReport&)>& chosen) {
  Reports some;
  for (const RankReport& report : reports) {
    if (report.activity != Activity::kLeft && chosen(report)) some.push_back(&report);
  }
  return some;
}

}  // namespace

std::optional<std::string> find_hang(std::span<const RankReport> reports, int ranks, std::span<const std::string> hosts,
                                     double timeout) {
  const bool deadlocked = std::ssize(reports) == ranks && std::ranges::all_of(reports, [&](const RankReport& report) {
                            return waits_for_ranks(report) && report.seconds >= std::max(timeout, kShortestSilence);
                          });
  const Reports overdue = those(reports, [&](const RankReport& report) { return is_overdue(report, timeout); });
  if (overdue.empty() && !deadlocked) return std::nullopt;

  const auto is_waiting = [&](const RankReport& report) {
    return waits_for_ranks(report) && !is_silent(report, timeout);
  };
  const Reports waiting = those(reports, is_waiting);
  // Work is no fault while the others only wait for it to end.
  const bool late = std::ranges::any_of(overdue, [&](const RankReport* report) { return is_waiting(*report); });
  Reports absent = those(reports, [&](const RankReport& report) {
    return !is_waiting(report) && (late || is_silent(report, timeout) || is_overdue(report, timeout));
  });
  constexpr const char* kAdvice = "If the job is only slow, raise collective_timeout.";
  if (waiting.empty()) {
    return fmt::format("no progress for {:g} s: {}. {}", timeout, describe(absent, hosts, timeout), kAdvice);
  }

  const RankReport& witness = **std::ranges::max_element(waiting, {}, [](const RankReport* report) {
    return std::pair(report->activity == Activity::kCollective, report->seconds);
  });
  const auto is_with_witness = [&](const RankReport& report) {
    return is_waiting(report) && report.what == witness.what && report.phase == witness.phase;
  };
  // With no one else to blame, those that wait elsewhere have skipped this collective.
  if (absent.empty()) absent = those(reports, std::not_fn(is_with_witness));
  std::vector<int> witnesses;
  for (const RankReport* report : those(reports, is_with_witness)) witnesses.push_back(report->rank);
  return fmt::format(
      "{} waited {:.0f} s in {}{}. {} {}", name_ranks(witnesses, {}), witness.seconds, witness.what, while_in(witness),
      absent.empty() ? "All ranks are waiting, so suspect the network or a GPU, and run `preftune doctor`."
                     : fmt::format("Not arrived: {}.", describe(absent, hosts, timeout)),
      kAdvice);
}

}  // namespace preftune::parallel
