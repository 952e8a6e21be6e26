#include "data/row_collector.h"

#include <utility>

#include "base/error.h"
#include "data/cutting.h"
#include "data/row_encoder.h"

namespace preftune::data {

std::string describe(const BadRow& row, const RecordFiles& files, const std::vector<FileSpan>& spans) {
  return fmt::format("{}: {}{}", files.place(row.line, spans), row.problem, row.problem.ends_with('.') ? "" : ".");
}

void refuse_bad_row(const std::string& description) {
  throw InputError("{} Fix it, or set skip_bad_rows.", description);
}

void RowCollector::add(Dataset rows) {
  if (!settings_.skip_bad_rows && !rows.skipped.empty())
    refuse_bad_row(describe(rows.skipped.front(), files_, files_.spans()));
  writer_.take_notes(rows);
  for (Example& row : rows.rows) {
    check_same_kind(row);
    if (settings_.shape == RowShape::kUnpaired) {
      add_unpaired(std::move(row));
    } else {
      writer_.add(row);
    }
  }
}

void RowCollector::finish() {
  close_block();
  writer_.finish(files_.spans());
}

void RowCollector::check_same_kind(const Example& row) {
  if (!first_) first_ = row;
  if (row.ranked == first_->ranked) return;
  throw InputError(
      "{}: this is a {}, but line {} is a {}, and the two have different losses. Write each pair as a ranking of two "
      "\"replies\".",
      files_.place(row.line, files_.spans()), row.ranked ? "ranking" : "pair", first_->line,
      row.ranked ? "pair" : "ranking");
}

// Parts the two rows that a pair became, as TRL does: of every 1,000 lines, the rejected answers come last. So a row's
// mismatched answer is one to another prompt.
void RowCollector::add_unpaired(Example row) {
  constexpr int64_t kLinesInBlock = 1000;
  const bool is_new_line = std::exchange(last_line_, row.line) != row.line;
  if (is_new_line && lines_++ % kLinesInBlock == 0) close_block();
  if (is_new_line || row.desirable) {
    writer_.add(row);
  } else {
    rejected_.push_back(std::move(row));
  }
}

void RowCollector::close_block() {
  for (const Example& row : std::exchange(rejected_, {})) writer_.add(row);
}

void write_mismatched(const RowStore& rows, Mismatching how, const LengthLimits& limits, StoreWriter& writer) {
  const int64_t chunk = how.chunk;
  for (int64_t i = 0; i < rows.size(); ++i) {
    int64_t partner = i % chunk > 0 ? i - 1 : std::min(i + chunk, rows.size()) - 1;
    if (partner == i && (chunk == 1 || !how.as_in_trl)) partner = (i + rows.size() - 1) % rows.size();
    Example own = rows.row(i);
    Example row{std::move(own.prompt), {}, own.line};
    row.completions = {{rows.row(partner).completions.front().tokens}};
    cut_to_fit(row, {limits.row, limits.prompt, Truncation::kKeepPrompt, limits.answer});
    writer.add(row);
  }
  writer.finish();
}

}  // namespace preftune::data
