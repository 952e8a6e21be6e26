#include "io/set_aside.h"

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/paths.h"
#include "io/file.h"

namespace preftune::io {
namespace fs = std::filesystem;

fs::path unused_earlier_name(const fs::path& path) {
  const std::string name = path.filename();
  fs::path unused = path.parent_path() / fmt::format("{}{}", kEarlierPrefix, name);
  for (int number = 2; is_in_its_folder(unused); ++number)
    unused.replace_filename(fmt::format("{}{}-{}", kEarlierPrefix, number, name));
  return unused;
}

void set_aside(const fs::path& path) {
  const fs::path name = unused_earlier_name(path);
  move_path(path, name);
  log_warning("{} is in this run's way, and is kept as {}.", path.string(), name.filename().string());
}

void copy_aside(const fs::path& file) {
  const fs::path name = unused_earlier_name(file);
  std::error_code failure;
  fs::copy_file(file, name, failure);
  if (failure) throw Error("{}: cannot be copied to {} ({}).", file.string(), name.string(), failure.message());
  sync_to_disk(name);
  log_info("{} is kept as it is now in {}", file.string(), name.filename().string());
}

void move_path(const fs::path& from, const fs::path& to) {
  const fs::path parent = fs::absolute(to).parent_path();
  make_folder(parent);
  std::error_code failure;
  fs::rename(from, to, failure);
  if (failure) throw Error("{}: cannot be renamed to {} ({}).", from.string(), to.string(), failure.message());
  sync_to_disk(parent);
}

}  // namespace preftune::io
