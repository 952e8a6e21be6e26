// Writes the file of a RowStore, a row at a time.
#pragma once

#include "data/store/row_store.h"
#include "io/file.h"

namespace preftune::data {

// A failure to write, such as a full disk, throws Error.
class StoreWriter {
 public:
  // The file has another name until it is finished, and is removed if it never is.
  StoreWriter(std::filesystem::path path, std::string key);
  StoreWriter(const StoreWriter&) = delete;
  StoreWriter& operator=(const StoreWriter&) = delete;
  ~StoreWriter();

  void add(const Example& row);
  // Its remarks, bad rows and forms.
  void take_notes(const Dataset& dataset);
  void finish(std::vector<FileSpan> spans = {});

 private:
  void flush();
  std::string fingerprint() const;

  std::filesystem::path path_;
  std::string key_;
  io::File file_;
  std::string unwritten_;
  int64_t written_ = 0;
  std::vector<int64_t> offsets_{0};
  StoreSummary summary_;
};

}  // namespace preftune::data
