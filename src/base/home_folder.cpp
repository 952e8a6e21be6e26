#include "base/home_folder.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>

#include "base/error.h"

namespace preftune::inline base {

std::string expand_home(std::string_view path) {
  if (!path.starts_with('~')) return std::string(path);
  const std::string user(path.substr(1, path.find('/') - 1));
  const std::string rest(path.substr(1 + user.size()));
  const char* home = std::getenv("HOME");
  if (user.empty() && home != nullptr && *home != '\0') return home + rest;
  const passwd* account = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
  if (account != nullptr) return account->pw_dir + rest;
  if (user.empty()) throw InputError("{}: HOME is not set. Set it, or write the path out.", path);
  return std::string(path);
}

}  // namespace preftune::inline base
