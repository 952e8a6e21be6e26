#include "data/row_files.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/random.h"
#include "data/columns.h"
#include "data/json_lines.h"
#include "data/row_shapes.h"
#include "data/splits.h"

namespace preftune {
namespace {

std::vector<std::filesystem::path> files_of(const DatasetSettings& settings, Part part) {
  const bool own_files = part == Part::kHeldOut && settings.eval_fraction == 0;
  const auto& path = own_files && !settings.eval_file.empty() ? settings.eval_file : settings.train_file;
  if (path.empty()) throw InputError("dataset_name is missing. Give it in the recipe or as --dataset_name.");
  return own_files ? files_of_split(path, settings.test_split, "dataset_test_split")
                   : files_of_split(path, settings.train_split, "dataset_train_split");
}

}  // namespace

RowFiles::RowFiles(const DatasetSettings& settings, Part part)
    : settings_(settings), files_(files_of(settings, part)), lines_before_{0}, origin_(files_.front().string()) {
  if (files_.size() > 1) origin_ += fmt::format(" to {} (as one file)", files_.back().filename().string());
  const bool drawn = settings.eval_fraction > 0;
  std::vector<int64_t> lines;
  for (size_t i = 0; i < files_.size() - (drawn ? 0 : 1); ++i) {
    const int64_t before = lines_before_.back();
    const auto keep = [&](int64_t number, std::string_view) { lines.push_back(before + number); };
    lines_before_.push_back(before + for_each_line(files_[i], 0, 1, keep));
  }
  lines_before_.resize(files_.size());
  if (drawn && !lines.empty()) draw_held_out(std::move(lines), part);
}

// The draw knows only the lines' numbers, so every objective, model and length limit holds out the same lines.
void RowFiles::draw_held_out(std::vector<int64_t> lines, Part part) {
  constexpr double kRounding = 1 - 1e-12;  // 0.07 * 100 is a little above 7.
  const double fraction = settings_.eval_fraction;
  const auto total = static_cast<double>(lines.size());
  const double count = fraction >= 1 ? fraction : std::ceil(fraction * total * kRounding);
  if (count >= total) {
    throw InputError("{}: eval_fraction {} holds out all of its rows ({}), and leaves none for training. Lower it.",
                     origin_, fraction, lines.size());
  }
  const RandomStream draws = RandomStream(settings_.seed).fork("held out");
  const auto edge = lines.begin() + static_cast<int64_t>(count);
  std::ranges::nth_element(lines, edge, {}, [&](int64_t line) { return draws.bits(line); });
  left_out_ = part == Part::kTraining ? std::vector(lines.begin(), edge) : std::vector(edge, lines.end());
  std::ranges::sort(left_out_);
}

std::string RowFiles::place(int64_t line) const {
  const auto file = std::ranges::lower_bound(lines_before_, line) - lines_before_.begin() - 1;
  return fmt::format("{}, line {}", files_[file].string(), line - lines_before_[file]);
}

std::optional<RowShape> RowFiles::usual_shape() const {
  constexpr int64_t kLinesSeen = 100;
  std::map<std::optional<RowShape>, int> votes;
  const auto vote = [&](int64_t, std::string_view text) {
    try {
      ++votes[shape_of(parse_json_line(text), settings_.text_field)];
    } catch (const InputError&) {
      ++votes[std::nullopt];  // Reading the rows says what is wrong with it.
    }
  };
  for_each_line(files_.front(), 0, 1, vote, kLinesSeen);
  votes.erase(std::nullopt);
  if (votes.empty()) return std::nullopt;
  return std::ranges::max_element(votes, {}, [](const auto& entry) { return entry.second; })->first;
}

void RowFiles::read_line(Dataset& dataset, int64_t line, std::string_view text, const RowEncoder& encoder) const {
  if (std::ranges::binary_search(left_out_, line)) return;
  try {
    ShapedRows shaped = shape_rows(parse_json_line(text), encoder, settings_);
    for (Row& row : shaped.rows) dataset.rows.emplace_back(std::move(row)).line = line;
    for (const Remark remark : shaped.remarks) dataset.remarks.push_back({line, remark});
  } catch (const InputError& failure) {
    std::string message = fmt::format("{}: {}", place(line), failure.what());
    if (!message.ends_with('.')) message += '.';
    if (!settings_.skip_bad_rows) throw InputError("{} Fix it, or set skip_bad_rows.", message);
    dataset.skipped.push_back(std::move(message));
  }
}

Dataset RowFiles::read(const RowEncoder& encoder, int part, int parts) const {
  // The files are laid end to end and each divided into `parts` pieces. A part is then as many pieces as there are
  // files.
  const Range pieces = Range{part, part + 1}.scaled(std::ssize(files_));
  Dataset dataset;
  for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
    const int64_t file = piece / parts;
    for_each_line(files_[file], static_cast<int>(piece % parts), parts, [&](int64_t number, std::string_view text) {
      read_line(dataset, lines_before_[file] + number, text, encoder);
    });
  }
  return dataset;
}

void RowFiles::finish(Dataset& dataset) const {
  dataset.origin = origin_;
  std::vector<Row>& rows = dataset.rows;
  const auto other = std::ranges::find_if(rows, [&](const Row& row) { return row.ranked != rows.front().ranked; });
  if (other != rows.end()) {
    throw InputError(
        "{}: this is a {}, but line {} is a {}, and the two have different losses. Write each pair as a ranking of two "
        "\"replies\".",
        place(other->line), other->ranked ? "ranking" : "pair", rows.front().line, other->ranked ? "pair" : "ranking");
  }
  if (settings_.shape == RowShape::kUnpaired) part_pairs(rows);
}

}  // namespace preftune
