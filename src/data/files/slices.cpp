#include "data/files/slices.h"

#include <algorithm>
#include <cmath>

#include "base/ascii.h"
#include "base/error.h"
#include "base/number_text.h"

namespace preftune::data {
namespace {

bool take_ending(std::string_view& text, std::string_view ending) {
  if (!text.ends_with(ending)) return false;
  text.remove_suffix(ending.size());
  return true;
}

// As in `datasets`, a sign of percent on either bound holds for both.
bool parse_bound(std::string_view text, std::optional<int64_t>& bound, bool& percent) {
  text = trimmed(text);
  if (text.empty()) return true;
  percent = take_ending(text, "%") || percent;
  std::string digits(text);
  std::erase(digits, '_');
  bound = exact_number<int64_t>(digits);
  return bound.has_value();
}

std::optional<SplitSlice> parse_slice(std::string_view text) {
  SplitSlice slice;
  slice.equal_percents = take_ending(text, "(pct1_dropremainder)");
  take_ending(text, "(closest)");
  if (!text.ends_with(']')) {
    slice.split = text;
    return text.empty() || text.find('[') != std::string_view::npos ? std::nullopt : std::optional(slice);
  }
  text.remove_suffix(1);
  slice.split = trimmed(take_until(text, '['));
  if (slice.split.empty()) slice.split = "train";
  if (text.find(':') == std::string_view::npos) return std::nullopt;
  if (!parse_bound(take_until(text, ':'), slice.from, slice.percent)) return std::nullopt;
  if (!parse_bound(text, slice.to, slice.percent)) return std::nullopt;
  const auto is_percent = [](int64_t bound) { return bound >= -100 && bound <= 100; };
  if (slice.percent && !(is_percent(slice.from.value_or(0)) && is_percent(slice.to.value_or(0)))) return std::nullopt;
  return slice;
}

}  // namespace

Range SplitSlice::rows_of(int64_t count) const {
  const auto row = [&](int64_t bound) {
    if (percent) {  // Halves go to the even number, as in Python.
      bound = equal_percents ? bound * (count / 100) : std::llrint(static_cast<double>(bound * count) / 100);
    }
    return std::clamp<int64_t>(bound < 0 ? count + bound : bound, 0, count);
  };
  const int64_t begin = from ? row(*from) : 0;
  return {begin, std::max(begin, to ? row(*to) : count)};
}

std::vector<SplitSlice> parse_slices(const std::string& text, const std::string& key) {
  std::vector<SplitSlice> slices;
  std::string_view rest = text;
  do {
    const std::optional<SplitSlice> slice = parse_slice(trimmed(take_until(rest, '+')));
    if (!slice || text.ends_with('+')) {
      throw InputError(
          "{} is \"{}\", which is not a split. Write it as train, train[:10%], train[100:200] or train+test, with "
          "whole numbers.",
          key, text);
    }
    slices.push_back(*slice);
  } while (!rest.empty());
  return slices;
}

}  // namespace preftune::data
