// A whole data set's tokens, in a file from which rows are read as they are needed. It is not mapped into memory,
// because a mapped file that someone shortens ends the process with SIGBUS.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/files/record_files.h"
#include "data/length_counts.h"
#include "io/file.h"

namespace preftune::data {

struct RemarkedLines {
  int64_t count = 0;
  std::vector<int64_t> first;  // A few of them.
};

// What is known of all the rows, so that no start needs to read them.
struct StoreSummary {
  // Changes with the rows' order, and with all in a row that bears on the loss. Checkpoints hold it.
  std::string fingerprint;
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t desirable = 0;
  int64_t most_answers = 0;
  int64_t longest_row = 0;
  int64_t longest_text = 0;  // A prompt and one answer.
  int32_t largest_token = 0;
  LengthCounts lengths;

  std::map<Remark, RemarkedLines> remarks;
  std::vector<BadRow> skipped;
  std::map<std::string, int64_t> forms;
  std::vector<FileSpan> spans;
};

class RowStore {
 public:
  // Null unless the file is there, whole, and was written under this key.
  static std::unique_ptr<RowStore> open(const std::filesystem::path& path, const std::string& key);

  const StoreSummary& summary() const { return summary_; }
  int64_t size() const { return summary_.rows; }

  // Throws Error if the row's bytes have changed since they were written.
  Example row(int64_t index) const;

 private:
  explicit RowStore(const std::filesystem::path& path) : file_(path, io::File::Mode::kRead), bytes_(file_.size()) {}

  bool read_summary(const std::string& key);
  std::string bytes_of(int64_t begin, int64_t end) const;  // Empty unless they are all in the file.

  io::File file_;
  int64_t bytes_;        // When it was opened.
  int64_t offsets_ = 0;  // Where the table of the rows' offsets begins.
  StoreSummary summary_;
};

}  // namespace preftune::data
