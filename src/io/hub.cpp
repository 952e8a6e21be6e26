#include "io/hub.h"

#include "base/error.h"

namespace preftune {

std::filesystem::path fetch_model(const std::string& name, const std::string& /*revision*/) {
  throw InputError("{}: is not a folder, and this build cannot download models. Give a model's folder.", name);
}

std::filesystem::path resolve_model(const std::string& name_or_path, const std::string& revision,
                                    ModelParts /*parts*/) {
  return std::filesystem::is_directory(name_or_path) ? name_or_path : fetch_model(name_or_path, revision).string();
}

}  // namespace preftune
