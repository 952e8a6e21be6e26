#include "base/path_pattern.h"

#include <glob.h>

#include <memory>

#include "base/error.h"

namespace preftune::inline base {

std::vector<std::filesystem::path> paths_matching(const std::string& pattern) {
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&found, globfree);
  const int status = glob(pattern.c_str(), 0, nullptr, &found);
  if (status != 0 && status != GLOB_NOMATCH) throw InputError("{}: cannot be listed.", pattern);
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

}  // namespace preftune::inline base
