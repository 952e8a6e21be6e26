// Large files, read and written by offset, and the folders that hold them. Every failure names the path.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

namespace preftune::io {

class File {
 public:
  enum class Mode {
    kRead,
    kWrite,      // Creates the file, and keeps what it holds.
    kGroupLock,  // For lock() alone, on a file that other users of the group lock too.
  };

  // A file that cannot be read is an InputError, and one that cannot be written an Error.
  File(std::filesystem::path path, Mode mode);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const;

  void read(int64_t offset, void* to, int64_t bytes) const;
  void scan(const std::function<void(std::string_view)>& consume) const;  // The whole file, a block at a time.
  void write(int64_t offset, const void* from, int64_t bytes);
  void sync();  // Also reports the write errors that the system had put off.

  // Takes the advisory lock until the file is closed. False if another process has it and `wait` is false.
  bool lock(bool wait);

 private:
  [[noreturn]] void fail_to_read() const;
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  int descriptor_;
};

void make_folder(const std::filesystem::path& folder);  // With its parents. It may exist.
void remove_path(const std::filesystem::path& path);    // A file or a whole folder. It may be missing.

// True if `name` has one component, so that it stays inside the folder to which it is joined.
bool is_plain_name(std::string_view name);

// True if each of the components of `name` is plain.
bool is_inner_path(std::string_view name);

}  // namespace preftune::io
