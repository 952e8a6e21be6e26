// A window that slides over a text file. The file may be compressed or in UTF-16; the window holds UTF-8, without the
// byte-order mark.
#pragma once

#include <iconv.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "data/files/byte_stream.h"

namespace preftune::data {

// The methods throw InputError.
class TextInput {
 public:
  // The window starts as the file's first block, from which its format can be told.
  explicit TextInput(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return bytes_.path(); }
  bool is_compressed() const { return bytes_.is_compressed(); }
  double progress() const { return bytes_.progress(); }

  std::string_view window() const { return std::string_view(text_).substr(start_); }
  int64_t offset() const { return offset_; }  // Of the window's start, as is line().
  int64_t line() const { return line_; }
  char line_end() const { return line_end_; }  // '\r' in a file that has no '\n'.
  void set_line_end(char line_end) { line_end_ = line_end; }

  // Lengthens the window, which may move it in memory. False at the file's end. The window should hold the start of
  // one record, since this refuses to go past a record's limit.
  bool extend();
  void drop(size_t bytes);
  void drop_to(int64_t offset);

  // The place in the window of the first `byte` at or after `from`. Extends the window until it is found.
  std::optional<size_t> find(char byte, size_t from = 0);

  void check_record_size(size_t bytes) const;
  [[noreturn]] void refuse(std::string_view complaint) const;  // Names the file and the line.

 private:
  void decode();

  ByteStream bytes_;
  std::unique_ptr<void, int (*)(iconv_t)> utf16_{nullptr, iconv_close};
  std::string undecoded_;
  std::string text_;
  size_t start_ = 0;
  int64_t offset_ = 0;
  int64_t line_ = 1;
  char line_end_ = '\n';
};

}  // namespace preftune::data
