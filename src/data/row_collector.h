// Puts the rows of a data set into a store as they come, and applies the rules that span rows.
#pragma once

#include <optional>

#include "data/store/store_writer.h"

namespace preftune::data {

// "train.jsonl, line 7: what is wrong."
std::string describe(const BadRow& row, const RecordFiles& files, const std::vector<FileSpan>& spans);

[[noreturn]] void refuse_bad_row(const std::string& description);

class RowCollector {
 public:
  RowCollector(const RecordFiles& files, const DatasetSettings& settings, StoreWriter& writer)
      : files_(files), settings_(settings), writer_(writer) {}

  // Throws InputError for a bad row, unless those are skipped, and for a mixture of pairs and rankings.
  void add(Dataset rows);
  void finish();

 private:
  void check_same_kind(const Example& row);
  void add_unpaired(Example row);
  void close_block();

  const RecordFiles& files_;
  const DatasetSettings& settings_;
  StoreWriter& writer_;
  std::optional<Example> first_;
  int64_t last_line_ = 0;
  int64_t lines_ = 0;
  std::vector<Example> rejected_;
};

// Each row's prompt with the answer of the row before it, cyclically, within chunks. A row that is alone in its chunk
// takes the answer of the row before it too.
struct Mismatching {
  int64_t chunk = 0;
  bool as_in_trl = false;  // A last chunk of one row, behind larger ones, keeps its own answer.
};
void write_mismatched(const RowStore& rows, Mismatching how, const LengthLimits& limits, StoreWriter& writer);

}  // namespace preftune::data
