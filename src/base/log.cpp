#include "base/log.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>

#include "base/printable.h"
#include "base/timer.h"

namespace preftune::inline base {
namespace {

constexpr double kSecondsBetweenLogLines = 30;
constexpr double kSecondsBetweenRedraws = 0.1;
constexpr int kBarWidth = 16;

bool log_muted = false;
bool bar_on_screen = false;

void print(const std::string& text) {
  // Nothing better can be done when the log itself cannot be written.
  static_cast<void>(std::fwrite(text.data(), 1, text.size(), stderr));
}

// Zero when standard error is not a terminal, or is a launcher's pseudo-terminal, which has no size.
size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

}  // namespace

void mute_log(bool muted) { log_muted = muted; }
bool log_is_muted() { return log_muted; }

void log_line(std::string_view line) {
  if (log_muted) return;
  print(fmt::format("{}{}\n", bar_on_screen ? "\r\033[K" : "", printable(line)));
  bar_on_screen = false;
}

Progress::Progress(std::string task, int64_t total, int64_t done)
    : task_(std::move(task)), total_(total), first_(done), started_(now_seconds()), last_shown_(started_) {}

Progress::~Progress() {
  if (bar_on_screen) print("\r\033[K");
  bar_on_screen = false;
}

void Progress::update(int64_t done, std::string_view status, bool important) {
  const double now = now_seconds();
  const size_t width = terminal_width();
  const double pause = width > 0 ? kSecondsBetweenRedraws : kSecondsBetweenLogLines;
  if (log_muted || (!important && now - last_shown_ < pause)) return;
  last_shown_ = now;

  std::string text(status);
  if (done > first_ && done < total_) {
    const double rate = static_cast<double>(done - first_) / (now - started_);
    text += fmt::format("  {} left", format_duration(static_cast<double>(total_ - done) / rate));
  }
  if (important || width == 0) log_line(fmt::format("{} {}", task_, text));
  if (width == 0) return;
  const int64_t filled = std::clamp<int64_t>(kBarWidth * done / std::max<int64_t>(total_, 1), 0, kBarWidth);
  const std::string bar = printable(fmt::format("{} [{:<{}}] {}", task_, std::string(filled, '#'), kBarWidth, text));
  print("\r\033[K" + bar.substr(0, width - 1));
  bar_on_screen = true;
}

std::string format_bytes(int64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes);
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.{}f} {}", size, unit == 0 ? 0 : 1, kUnits[unit]);
}

std::string format_count(int64_t count) {
  std::string digits = std::to_string(count);
  for (int64_t at = std::ssize(digits) - 3; at > (count < 0 ? 1 : 0); at -= 3) digits.insert(at, ",");
  return digits;
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace preftune::inline base
