#include "base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include "base/error.h"

namespace preftune::inline base {
namespace fs = std::filesystem;

std::string last_system_error() { return std::generic_category().message(errno); }

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InputError("{}: cannot be read ({}). Check the path.", path.string(), last_system_error());
  if (fs::is_directory(path)) throw InputError("{}: is a folder, where a file is needed.", path.string());
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

void write_file(const fs::path& path, std::string_view text) {
  const fs::path partial = fmt::format("{}.{}.partial", path.string(), getpid());
  std::ofstream file(partial, std::ios::binary);
  file << text;
  file.close();
  if (!file) {
    const std::string reason = last_system_error();
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw Error("{}: cannot be written ({}).", path.string(), reason);
  }
  publish(partial, path);
}

void sync_to_disk(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  const bool synced = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);
  const std::string reason = last_system_error();
  if (descriptor >= 0) close(descriptor);
  if (!synced) throw Error("{}: cannot be flushed to the disk ({}).", path.string(), reason);
}

void publish(const fs::path& finished, const fs::path& name) {
  sync_to_disk(finished);
  std::error_code failure;
  fs::rename(finished, name, failure);
  if (failure) throw Error("{}: cannot be renamed to {} ({}).", finished.string(), name.string(), failure.message());
  sync_to_disk(fs::absolute(name).parent_path());
}

}  // namespace preftune::inline base
