// The training or the held-out records of a job, as one stream, whatever files and formats they come from.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/settings.h"

namespace preftune::data {

struct Record {
  int64_t line = 0;     // From 1, and rising: all the files are numbered as one.
  int32_t source = 0;   // Its place in DatasetSettings::sources().
  std::string json;     // To be read by parse_json_line().
  std::string problem;  // In place of `json`, why this record is bad. It does not name the place.
};

// The lines of the stream from one after `lines_before` up to the next span are in one file.
struct FileSpan {
  int64_t lines_before = 0;
  int32_t file = 0;       // Its place in RecordFiles::files().
  bool has_lines = true;  // Else it counts rows, as Parquet does.
};

// "train.jsonl, line 7"
std::string place_of_line(int64_t line, const std::vector<std::filesystem::path>& files,
                          const std::vector<FileSpan>& spans);

// One rank reads. The methods throw InputError for what spoils a whole file.
class RecordFiles {
 public:
  // Finds the files, and fetches those of the hub. Reads no records, so it is quick on data of any size.
  RecordFiles(const DatasetSettings& settings, Part part);
  ~RecordFiles();

  const std::vector<std::filesystem::path>& files() const;
  // What the user calls all of it: "train.jsonl".
  std::string origin() const;
  // All that decides which records come, but for the files' contents. It holds no path.
  std::string selection() const;

  // Memory does not grow with a file's size.
  std::optional<Record> next();
  void rewind();
  double progress() const;                     // From 0 to 1.
  const std::vector<FileSpan>& spans() const;  // Of the records so far.

  // "train.jsonl, line 7". `spans` may be from an earlier reading of the same contents.
  std::string place(int64_t line, const std::vector<FileSpan>& spans) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace preftune::data
