#include "cuda/nccl_defaults.h"

#include <pwd.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "base/error.h"

namespace preftune::cuda {
namespace {

constexpr const char* kNvlsVariable = "NCCL_NVLS_ENABLE";

// NCCL looks the home folder up in the list of users, and not in HOME.
std::string users_settings_file() {
  if (const char* named = std::getenv("NCCL_CONF_FILE"); named != nullptr && *named != '\0') return named;
  const passwd* user = getpwuid(getuid());
  return user == nullptr ? "" : std::string(user->pw_dir) + "/.nccl.conf";
}

// Empty if it is not set. As in NCCL, the environment outranks the file.
std::string users_setting(const std::string& name) {
  if (const char* value = std::getenv(name.c_str())) return value;
  std::ifstream file(users_settings_file());
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name + "=")) return line.substr(name.size() + 1);
  }
  return "";
}

}  // namespace

void set_nccl_defaults() {
  if (!users_setting(kNvlsVariable).empty() || strcasestr(users_setting("NCCL_ALGO").c_str(), "nvls") != nullptr)
    return;
  require(setenv(kNvlsVariable, "0", /*replace=*/1) == 0, "the environment has room for a variable");
}

int users_most_nccl_blocks() {
  const std::string text = users_setting("NCCL_MAX_CTAS");
  int blocks = 0;
  std::from_chars(text.data(), text.data() + text.size(), blocks);
  return blocks;
}

}  // namespace preftune::cuda
