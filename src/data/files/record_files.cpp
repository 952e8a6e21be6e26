#include "data/files/record_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "base/error.h"
#include "base/random.h"
#include "data/files/file_formats.h"
#include "data/files/sources.h"
#include "data/files/stretch_reader.h"

namespace preftune::data {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kAllRows = std::numeric_limits<int64_t>::max();
constexpr double kMostRepeats = 1000;

// One of a source's slices.
struct Term {
  SplitSlice slice;
  std::vector<int32_t> files;
};

struct Source {
  std::vector<Term> terms;
  double fraction = 1;
};

}  // namespace

struct RecordFiles::State {
  int64_t count_records(const std::vector<int32_t>& numbers);
  void add_stretches(int32_t source);
  void draw_held_out();
  void start();

  Part part = Part::kTraining;
  double eval_fraction = 0;
  uint64_t seed = 0;
  std::vector<fs::path> files;
  std::vector<Source> sources;
  std::string origin;

  // What needs the records is put off until the first is asked for.
  std::map<int32_t, int64_t> records_in_file;
  std::vector<RecordStretch> stretches;
  RandomStream draws{0};
  uint64_t first_kept_draw = 0;  // Records that draw less are held out.
  std::optional<StretchReader> reader;
};

int64_t RecordFiles::State::count_records(const std::vector<int32_t>& numbers) {
  int64_t total = 0;
  for (const int32_t file : numbers) {
    if (!records_in_file.contains(file)) {
      const std::unique_ptr<RecordReader> records = open_records(files[file]);
      int64_t count = records->records().value_or(0);
      while (!records->records() && records->next()) ++count;
      records_in_file[file] = count;
    }
    total += records_in_file[file];
  }
  return total;
}

void RecordFiles::State::add_stretches(int32_t source) {
  const auto& [terms, fraction] = sources[source];
  std::vector<RecordStretch> once;
  for (const Term& term : terms) {
    const bool is_counted = fraction != 1 || term.slice.depends_on_count();
    once.push_back({source, term.files, term.slice.rows_of(is_counted ? count_records(term.files) : kAllRows)});
  }
  if (fraction == 1) {
    stretches.insert(stretches.end(), once.begin(), once.end());
    return;
  }
  int64_t rows = 0;
  for (const RecordStretch& stretch : once) rows += stretch.rows.size();
  const size_t first = stretches.size();
  auto wanted = static_cast<int64_t>(fraction * static_cast<double>(rows));
  for (size_t i = 0; wanted > 0; ++i) {
    RecordStretch& stretch = stretches.emplace_back(once[i % once.size()]);
    stretch.rows.end = std::min(stretch.rows.end, stretch.rows.begin + wanted);
    if (i >= once.size()) stretch.repeats = first + i % once.size();
    wanted -= stretch.rows.size();
  }
}

// The draw knows only where the records stand, so every objective, model and length limit holds out the same ones.
void RecordFiles::State::draw_held_out() {
  constexpr double kRounding = 1 - 1e-12;  // 0.07 * 100 is a little above 7.
  draws = RandomStream(seed).fork("held out");
  std::vector<uint64_t> drawn;
  for (StretchReader all(files, stretches); all.next();) {
    if (!all.is_repeat()) drawn.push_back(draws.bits(all.identity()));
  }
  if (drawn.empty()) return;
  const auto total = static_cast<double>(drawn.size());
  const double count = eval_fraction >= 1 ? eval_fraction : std::ceil(eval_fraction * total * kRounding);
  if (count >= total) {
    throw InputError("{}: eval_fraction {} holds out all of its rows ({}), and leaves none for training. Lower it.",
                     origin, eval_fraction, drawn.size());
  }
  const auto edge = drawn.begin() + static_cast<int64_t>(count);
  std::ranges::nth_element(drawn, edge);
  first_kept_draw = *edge;
}

void RecordFiles::State::start() {
  stretches.clear();
  for (int32_t source = 0; source < std::ssize(sources); ++source) add_stretches(source);
  if (eval_fraction > 0) draw_held_out();
  reader.emplace(files, stretches);
}

RecordFiles::RecordFiles(const DatasetSettings& settings, Part part) : state_(std::make_unique<State>()) {
  if (settings.sources(part).empty()) {
    throw InputError("dataset_name is missing. Give it in the recipe or as --dataset_name.");
  }
  State& state = *state_;
  state.part = part;
  state.eval_fraction = settings.eval_fraction;
  state.seed = settings.seed;
  std::map<fs::path, int32_t> numbers;
  for (const DataSource& given : settings.sources(part)) {
    if (!(given.fraction >= 0 && given.fraction <= kMostRepeats)) {
      throw InputError("{}: its weight is {}. Give one from 0 to {}.", given.name, given.fraction, kMostRepeats);
    }
    const SourceFiles found = find_files(given);
    state.origin += (state.origin.empty() ? "" : " + ") + found.title;
    Source& source = state.sources.emplace_back(Source{.fraction = given.fraction});
    for (const SlicedFiles& sliced : found.slices) {
      Term& term = source.terms.emplace_back(Term{sliced.slice});
      for (const fs::path& file : sliced.files) {
        const auto [entry, is_new] = numbers.emplace(file, state.files.size());
        if (is_new) state.files.push_back(file);
        term.files.push_back(entry->second);
      }
    }
  }
}

RecordFiles::~RecordFiles() = default;

const std::vector<fs::path>& RecordFiles::files() const { return state_->files; }

std::string RecordFiles::origin() const { return state_->origin; }

std::string RecordFiles::selection() const {
  std::string text = "formats";
  for (const fs::path& file : files()) text += fmt::format(" {}", static_cast<int>(format_by_name(file)));
  for (const Source& source : state_->sources) {
    text += fmt::format("; {} of", source.fraction);
    for (const auto& [slice, numbers] : source.terms) {
      text += fmt::format(" {}[{}:{} {} {}]", fmt::join(numbers, ","), slice.from.value_or(0),
                          slice.to.value_or(kAllRows), slice.percent, slice.equal_percents);
    }
  }
  if (state_->eval_fraction == 0) return text;
  return fmt::format("{}; part {} of draw {} {}", text, static_cast<int>(state_->part), state_->eval_fraction,
                     state_->seed);
}

std::optional<Record> RecordFiles::next() {
  State& state = *state_;
  if (!state.reader) state.start();
  while (std::optional<Record> record = state.reader->next()) {
    if (state.eval_fraction == 0) return record;
    const bool is_held_out = state.draws.bits(state.reader->identity()) < state.first_kept_draw;
    if (state.part == Part::kTraining ? !is_held_out : is_held_out && !state.reader->is_repeat()) return record;
  }
  return std::nullopt;
}

void RecordFiles::rewind() { state_->reader.reset(); }

double RecordFiles::progress() const { return state_->reader ? state_->reader->progress() : 0; }

const std::vector<FileSpan>& RecordFiles::spans() const {
  static const std::vector<FileSpan> none;
  return state_->reader ? state_->reader->spans() : none;
}

std::string RecordFiles::place(int64_t line, const std::vector<FileSpan>& spans) const {
  return place_of_line(line, files(), spans);
}

std::string place_of_line(int64_t line, const std::vector<fs::path>& files, const std::vector<FileSpan>& spans) {
  const FileSpan& span = *std::prev(std::ranges::lower_bound(spans, line, {}, &FileSpan::lines_before));
  return fmt::format("{}, {} {}", files[span.file].string(), span.has_lines ? "line" : "row", line - span.lines_before);
}

}  // namespace preftune::data
