#include "cli/sweep.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "base/number_text.h"
#include "base/percent_encoding.h"
#include "cli/dialects/dialect.h"
#include "cli/dialects/translate.h"
#include "cli/options.h"

namespace preftune::cli {
namespace {

// Slurm's default MaxArraySize is one more.
constexpr int64_t kMostPoints = 1000;
constexpr size_t kLongestPointName = 200;

Entry take_entry(std::vector<Entry>& entries, std::string_view key) {
  const auto found = std::ranges::find(entries, key, &Entry::key);
  if (found == entries.end()) return {};
  Entry entry = std::move(*found);
  entries.erase(found);
  return entry;
}

// A value that is long, or is no plain word, such as a path or a command, goes by its place in the list.
std::string label_of(const YamlValue& axis, size_t place) {
  const YamlValue& value = axis.items[place];
  const bool is_plain =
      value.is_scalar() && !value.text.empty() && value.text.size() <= 32 && percent_encoded(value.text) == value.text;
  return is_plain ? value.text : fmt::format("@{}", place);
}

// Our name for a key that only spells one of our options otherwise.
std::string_view option_of(Command command, const std::string& key) {
  const Option* option = option_behind(command, key);
  return option != nullptr ? option->name : std::string_view(key);
}

int64_t count_points(Command command, const Entry& sweep, const YamlValue& axes, const std::vector<Entry>& entries) {
  if (!axes.is_map()) sweep.refuse("but must be a map of keys to lists, such as {learning_rate: [1e-6, 5e-6]}.");
  int64_t points = 1;
  for (const YamlValue& axis : axes.items) {
    const Entry entry = sweep.part(axis);
    if (!axis.is_list() || axis.is_empty()) entry.refuse("but in a sweep it needs a list of values.");
    if (is_listed("sweep sweep_index output_dir", axis.key)) entry.refuse("but a sweep cannot vary it.");
    for (const Entry& other : entries) {
      if (other.is_flag && option_of(command, other.key) == option_of(command, axis.key))
        other.refuse("but the sweep varies it. Remove the flag, or the key from sweep.");
    }
    std::set<std::string> values;
    for (const YamlValue& value : axis.items) {
      if (!values.insert(value.flow_text()).second) entry.refuse("but a value stands twice in it. Remove one.");
    }
    points *= std::ssize(axis.items);
    if (points > kMostPoints) sweep.refuse(fmt::format("which has over {} combinations. Divide it.", kMostPoints));
  }
  return points;
}

int64_t index_of(Command command, const Entry& given, int64_t points) {
  const std::optional<std::string> text = given.is_empty() ? first_variable({"SLURM_ARRAY_TASK_ID"}) : given.text;
  if (!text && (command & (kTrain | kEval)) == 0) return 0;
  const std::optional<int64_t> index = text ? exact_number<int64_t>(*text) : std::nullopt;
  if (index && *index >= 0 && *index < points) return *index;
  throw InputError(
      "sweep has {0} runs, and {1}. Start them all with sbatch --array 0-{2} jobs/train.sbatch RECIPE, or one with "
      "--sweep_index from 0 to {2}.",
      points, text ? fmt::format("{:?} is not the index of one", *text) : "this job has not been told which it is",
      points - 1);
}

}  // namespace

std::optional<SweepPoint> take_sweep_point(Command command, std::vector<Entry>& entries) {
  const Entry sweep = take_entry(entries, "sweep");
  const Entry given_index = take_entry(entries, "sweep_index");
  if (sweep.is_empty()) {
    if (!given_index.is_empty()) given_index.refuse("but there is no sweep. Set one, or remove this.");
    return std::nullopt;
  }
  const YamlValue axes = sweep.tree();
  SweepPoint point{.points = count_points(command, sweep, axes, entries)};
  point.index = index_of(command, given_index, point.points);
  // The last key varies fastest.
  for (int64_t stride = point.points; const YamlValue& axis : axes.items) {
    stride /= std::ssize(axis.items);
    const size_t place = point.index / stride % axis.items.size();
    Entry& entry = point.entries.emplace_back(Entry{axis.items[place], true});
    entry.key = axis.key;
    point.name += fmt::format("{}{}={}", point.name.empty() ? "" : ",", axis.key, label_of(axis, place));
  }
  if (point.name.size() > kLongestPointName) point.name = fmt::format("run-{}", point.index);
  return point;
}

void SweepPoint::name_the_run(Options& options) const {
  log_info("sweep      run {} of 0-{}: {}", index, points - 1, name);
  options.set("output_dir", std::filesystem::path(options.required("output_dir")) / name, "the sweep");
  if (options.given("run_name")) options.set("run_name", options.text("run_name") + " " + name, "the sweep");
}

}  // namespace preftune::cli
