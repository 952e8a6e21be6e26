#include "job/run_settings.h"

#include <fmt/format.h>

#include <cstdlib>
#include <sstream>

namespace preftune::job {

std::string canonical_setting(const std::string& value) {
  std::string canonical;
  std::istringstream words(value);
  for (std::string word; words >> word;) {
    char* end = nullptr;
    const double number = std::strtod(word.c_str(), &end);
    // A double would round a large seed.
    const bool is_exact = word.find_first_not_of("0123456789") == std::string::npos && word.size() > 15;
    canonical += (canonical.empty() ? "" : " ") + (*end == '\0' && !is_exact ? fmt::format("{}", number) : word);
  }
  return canonical;
}

}  // namespace preftune::job
