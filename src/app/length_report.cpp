#include "app/length_report.h"

#include <algorithm>
#include <vector>

#include "base/log.h"
#include "base/range.h"

namespace preftune::app {
namespace {

constexpr int64_t kMostBins = 16;
constexpr int64_t kLongestBar = 40;

// Empty if nothing was counted.
std::string percentiles(std::string_view title, const std::map<int64_t, int64_t>& counts, int64_t rows) {
  if (counts.empty()) return "";
  std::string line = fmt::format("  {:<12}", title);
  for (const int64_t percent : {0, 50, 95, 100}) {
    auto entry = counts.begin();
    for (int64_t seen = entry->second; seen * 100 < rows * percent; seen += entry->second) ++entry;
    line += fmt::format("{:>9}", entry->first);
  }
  return line + "\n";
}

std::string histogram(const data::LengthCounts& lengths) {
  const int64_t longest = lengths.texts.rbegin()->first;
  int64_t width = 1;
  while (width * kMostBins < longest) width *= 2;
  std::vector<int64_t> bins(ceil_div(longest, width));
  for (const auto& [length, count] : lengths.texts) bins[(length - 1) / width] += count;
  const int64_t fullest = std::ranges::max(bins);
  std::string text = fmt::format("\nhistogram of lengths: rows by the tokens of the prompt{}\n",
                                 lengths.best.empty()    ? ""
                                 : lengths.worst.empty() ? " and the completion"
                                                         : " and the longest completion");
  for (int64_t bin = (lengths.texts.begin()->first - 1) / width; bin < std::ssize(bins); ++bin) {
    text += fmt::format("  {:>6} to {:<6}{:>9}{}{}\n", bin * width + 1, (bin + 1) * width, format_count(bins[bin]),
                        bins[bin] > 0 ? "  " : "", std::string(ceil_div(bins[bin] * kLongestBar, fullest), '#'));
  }
  return text;
}

std::string length_bias(const data::LengthCounts& lengths) {
  if (lengths.worst.empty()) return "";
  const auto share = [&](int64_t count) {
    return 100.0 * static_cast<double>(count) / static_cast<double>(lengths.rows);
  };
  return fmt::format("\nthe {} in {} of {} {} ({:.1f}%), and the shorter in {} ({:.1f}%)\n",
                     lengths.ranked ? "best reply is longer than the worst" : "chosen completion is the longer one",
                     format_count(lengths.best_is_longer), format_count(lengths.rows),
                     lengths.ranked ? "rankings" : "pairs", share(lengths.best_is_longer),
                     format_count(lengths.best_is_shorter), share(lengths.best_is_shorter));
}

}  // namespace

std::string length_report(const data::LengthCounts& lengths) {
  const std::string_view best = lengths.worst.empty() ? "completion" : lengths.ranked ? "best reply" : "chosen";
  return fmt::format("{:<14}{:>9}{:>9}{:>9}{:>9}\n", "tokens", "least", "median", "95%", "most") +
         percentiles("prompt", lengths.prompts, lengths.rows) + percentiles(best, lengths.best, lengths.rows) +
         percentiles(lengths.ranked ? "worst reply" : "rejected", lengths.worst, lengths.rows) + histogram(lengths) +
         length_bias(lengths);
}

}  // namespace preftune::app
