// Reads stretches of records from files, one after another, and numbers their lines as those of one file.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "base/range.h"
#include "data/files/record_files.h"
#include "data/files/record_reader.h"

namespace preftune::data {

struct RecordStretch {
  int32_t source = 0;
  std::vector<int32_t> files;
  Range rows;                     // Of the files together. It may reach past their end.
  std::optional<size_t> repeats;  // The earlier stretch with which this one starts, or of which it is the start.
};

class StretchReader {
 public:
  // Both must outlive this.
  StretchReader(const std::vector<std::filesystem::path>& files, const std::vector<RecordStretch>& stretches);

  std::optional<Record> next();
  double progress() const;
  const std::vector<FileSpan>& spans() const { return spans_; }

  // Names the latest record for the draw of held-out ones: its line in JSON Lines, and else its row, so that the same
  // rows are drawn in any format. A repeat has the identity of its original.
  int64_t identity() const { return identities_before_ + identity_; }
  bool is_repeat() const { return stretches_[stretch_].repeats.has_value(); }

 private:
  void open_file();
  void close_file();

  const std::vector<std::filesystem::path>& files_;
  const std::vector<RecordStretch>& stretches_;
  std::vector<FileSpan> spans_;
  std::vector<int64_t> first_identities_;  // Of each stretch so far.
  std::vector<double> bytes_before_{0};    // Of each stretch, and of the end.

  size_t stretch_ = 0;
  size_t file_ = 0;  // In the stretch, as are the next two.
  int64_t row_ = 0;
  double bytes_done_ = 0;
  std::unique_ptr<RecordReader> reader_;
  double file_bytes_ = 0;
  int64_t line_ = 0;  // In the file, as is the next.
  int64_t identity_ = 0;
  int64_t lines_before_ = 0;
  int64_t identities_before_ = 0;
  int64_t identities_used_ = 0;
};

}  // namespace preftune::data
