// The records of one file, each as the text of a JSON object. The Arrow module implements this too, so all is inline.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace preftune::data {

constexpr size_t kLargestRecordBytes = size_t{64} << 20;
constexpr int kDeepestNesting = 100;

struct FileRecord {
  int64_t number = 0;  // From 1, and rising.
  std::string json;
  std::string problem;  // In place of `json`, why this record is bad. It does not name the place.
};

class RecordReader {
 public:
  virtual ~RecordReader() = default;

  // Throws InputError for what spoils the whole file.
  virtual std::optional<FileRecord> next() = 0;
  virtual double progress() const = 0;  // From 0 to 1.

  // Whether a record's number is that of its first line. Else it counts rows.
  virtual bool has_lines() const { return false; }
  // Only for JSON Lines: the lines passed so far, blank ones too.
  virtual std::optional<int64_t> json_lines() const { return std::nullopt; }
  // Where it is known without reading them.
  virtual std::optional<int64_t> records() const { return std::nullopt; }
  // After the last record of an Arrow stream: the file ended where a batch did, without the marker of a stream's end.
  virtual bool lacks_end_marker() const { return false; }
};

}  // namespace preftune::data
