#include "report/tracker.h"

#include <array>
#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/paths.h"
#include "base/timer.h"
#include "io/bridge_command.h"

namespace preftune::report {
namespace {

// A job that was stopped has little of its allocation left.
constexpr double kSecondsToCloseAfterStop = 20;
constexpr double kSecondsToClose = 120;

std::string json_line(const nlohmann::json& message) {
  return message.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

nlohmann::json end_of(const std::filesystem::path& log) {
  return {{"path", std::filesystem::absolute(log).string()},
          {"offset", is_plain_file(log) ? std::filesystem::file_size(log) : 0}};
}

}  // namespace

Tracker::Tracker(std::string name, const job::TrackerSettings& settings, const TrackedRun& run)
    : name_(std::move(name)), errors_(name_, settings.python) {
  try {
    const std::string folder = std::filesystem::canonical(run.metrics.parent_path()).filename();
    unsent_ = json_line({{"id", run.id},
                         {"name", settings.run_name.empty() ? folder : settings.run_name},
                         {"recipe", run.recipe},
                         {"variables", settings.variables},
                         {"metrics", end_of(run.metrics)},
                         {"samples", run.samples && settings.logs_completions ? end_of(*run.samples) : nullptr}});
    client_.emplace(io::bridge_command(settings.python, "run_preftune_tracker.py") + " " + name_);
  } catch (const std::exception& failure) {
    give_up(failure.what());
  }
  poll();
}

void Tracker::give_up(const std::string& why) {
  client_.reset();
  errors_.flush();
  log_warning("this job sends nothing more to {}: {}\n  Training is not affected, and metrics.jsonl has every line.",
              name_, errors_.redacted(why));
}

void Tracker::exchange() {
  io::ChildProcess& client = client_.value();
  const std::optional<std::string> end = client.wait_for_end(0);
  if (!unsent_.empty()) unsent_.erase(0, client.write(unsent_));
  errors_.add(client.read_errors());
  unread_ += client.read_output();
  for (size_t line_end = 0; (line_end = unread_.find('\n')) != std::string::npos; unread_.erase(0, line_end + 1)) {
    const nlohmann::json message = nlohmann::json::parse(unread_.substr(0, line_end), nullptr, false);
    if (message.contains("info")) log_info("{:<11}{}", name_, message["info"].get<std::string>());
    if (message.contains("failure")) return give_up(message["failure"]);
    if (message.contains("closed")) return client_.reset();
  }
  if (end) give_up(fmt::format("its process {}. Check the key python.", *end));
}

void Tracker::poll() {
  try {
    if (client_) exchange();
  } catch (const std::exception& failure) {
    give_up(failure.what());
  }
}

void Tracker::start_closing(RunEnd end) {
  constexpr std::array kNames{"finished", "stopped", "failed"};
  unsent_ += json_line({{"end", kNames.at(static_cast<size_t>(end))}});
  poll();
}

void Tracker::wait(RunEnd end) {
  const double limit = end == RunEnd::kFinished ? kSecondsToClose : kSecondsToCloseAfterStop;
  for (const Stopwatch waited; client_; poll()) {
    if (waited.seconds() > limit) return give_up(fmt::format("it has not closed the run in {} s.", limit));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

}  // namespace preftune::report
