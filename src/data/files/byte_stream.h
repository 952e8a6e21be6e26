// A file's bytes, a block at a time, with gzip or zstd undone where the content shows one.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "io/file.h"

namespace preftune::data {

class Decompressor;

class ByteStream {
 public:
  static constexpr size_t kBlockBytes = size_t{256} << 10;

  explicit ByteStream(const std::filesystem::path& path);
  ~ByteStream();

  const std::filesystem::path& path() const { return file_.path(); }
  bool is_compressed() const { return decompressor_ != nullptr; }
  double progress() const;

  // Appends a block, which is short only at the end. False if there was nothing left. Throws InputError.
  bool append_to(std::string& bytes);

 private:
  void append_stored(std::string& bytes);
  void append_decompressed(std::string& bytes);

  io::File file_;
  int64_t size_;
  int64_t read_ = 0;
  int64_t given_ = 0;
  std::unique_ptr<Decompressor> decompressor_;
  std::string compressed_;
  std::string_view unused_;  // The end of `compressed_`.
};

}  // namespace preftune::data
