#include "io/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/files.h"

namespace preftune::io {
namespace fs = std::filesystem;

namespace {

int open_in_mode(const fs::path& path, File::Mode mode) {
  const int descriptor =
      open(path.c_str(), O_CLOEXEC | (mode == File::Mode::kRead ? O_RDONLY : O_RDWR | O_CREAT), 0666);
  if (mode != File::Mode::kGroupLock) return descriptor;
  // Another user's lock may be closed to writing. Most file systems lock a file that is only read, too.
  if (descriptor < 0 && errno == EACCES && access(path.c_str(), R_OK) == 0)
    return open(path.c_str(), O_CLOEXEC | O_RDONLY);
  // Whatever the umask, as in huggingface_hub. It fails on another user's file, which needs no change.
  if (descriptor >= 0) static_cast<void>(fchmod(descriptor, 0664));
  return descriptor;
}

}  // namespace

File::File(fs::path path, Mode mode) : path_(std::move(path)), descriptor_(open_in_mode(path_, mode)) {
  if (descriptor_ >= 0) return;
  if (mode == Mode::kRead) fail_to_read();
  fail_to_write();
}

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_to_read();
  return status.st_size;
}

void File::read(int64_t offset, void* to, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count == 0) throw InputError("{}: became shorter while it was being read. Run again.", path_.string());
    if (count < 0 && errno != EINTR) fail_to_read();
    done += std::max<ssize_t>(count, 0);
  }
}

void File::scan(const std::function<void(std::string_view)>& consume) const {
  constexpr int64_t kBlockBytes = 1 << 20;
  const int64_t end = size();
  std::string block;
  for (int64_t offset = 0; offset < end; offset += kBlockBytes) {
    block.resize(std::min(kBlockBytes, end - offset));
    read(offset, block.data(), std::ssize(block));
    consume(block);
  }
}

void File::write(int64_t offset, const void* from, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pwrite(descriptor_, static_cast<const char*>(from) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) fail_to_write();
    done += std::max<ssize_t>(count, 0);
  }
}

void File::sync() {
  if (fsync(descriptor_) != 0) fail_to_write();
}

bool File::lock(bool wait) {
  while (flock(descriptor_, LOCK_EX | (wait ? 0 : LOCK_NB)) != 0) {
    // Any other failure means a file system without locks, where everyone goes ahead.
    if (errno != EINTR) return errno != EWOULDBLOCK;
  }
  return true;
}

void File::fail_to_read() const {
  throw InputError("{}: cannot be read ({}). Check the path and its permissions.", path_.string(), last_system_error());
}

void File::fail_to_write() const { throw Error("{}: cannot be written ({}).", path_.string(), last_system_error()); }

void make_folder(const fs::path& folder) {
  std::error_code failure;
  fs::create_directories(folder, failure);
  if (failure) throw Error("{}: the folder cannot be made ({}).", folder.string(), failure.message());
}

void remove_path(const fs::path& path) {
  std::error_code failure;
  fs::remove_all(path, failure);
  if (failure) throw Error("{}: cannot be removed ({}).", path.string(), failure.message());
}

bool is_plain_name(std::string_view name) {
  const auto forbidden = [](unsigned char letter) { return letter == '/' || letter < ' '; };
  return !name.empty() && name != "." && name != ".." && std::ranges::none_of(name, forbidden);
}

bool is_inner_path(std::string_view name) {
  const size_t slash = name.find('/');
  return is_plain_name(name.substr(0, slash)) && (slash == name.npos || is_inner_path(name.substr(slash + 1)));
}

}  // namespace preftune::io
