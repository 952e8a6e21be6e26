#include "data/files/dataset_card.h"

#include <yaml-cpp/yaml.h>

#include "base/ascii.h"
#include "base/error.h"
#include "data/files/text_input.h"

namespace preftune::data {
namespace {

// Aliases let a short text stand for very many. The hub's largest cards have a few thousand.
constexpr int64_t kMostPatterns = 200'000;

// Only the entry `configs`, so that a fault elsewhere in the card does no harm.
std::string configs_entry(const std::filesystem::path& readme) {
  TextInput input(readme);
  std::string entry;
  bool inside = false;
  bool opened = false;
  for (size_t length = 0; const std::optional<size_t> end = input.find('\n'); input.drop(length)) {
    length = *end + 1;
    const std::string_view line = input.window().substr(0, length);
    const std::string_view text = trimmed(line);
    if (text.empty()) continue;
    if ((text == "---") == opened) break;
    opened = true;
    if (std::string_view(" -#").find(line.front()) == std::string_view::npos) inside = line.starts_with("configs:");
    if (inside) entry += line;
  }
  return entry;
}

class CardReader {
 public:
  explicit CardReader(const std::filesystem::path& readme) : readme_(readme.string()) {}

  Subset subset(const YAML::Node& config) {
    Subset subset{config["config_name"].as<std::string>("default"), config["default"].as<bool>(false),
                  config["data_dir"].as<std::string>("")};
    if (!subset.folder.empty() && !subset.folder.ends_with('/')) subset.folder += '/';
    const YAML::Node files = config["data_files"];
    if (!files || files.IsNull()) return subset;
    if (files.IsMap()) {
      for (const auto& split : files) add(subset.patterns[split.first.as<std::string>()], split.second);
    } else if (files.IsSequence() && files.size() > 0 && files[0].IsMap()) {
      for (const auto& split : files) add(subset.patterns[split["split"].as<std::string>()], split["path"]);
    } else {
      add(subset.patterns["train"], files);
    }
    return subset;
  }

 private:
  void add(std::vector<std::string>& patterns, const YAML::Node& paths) {
    count_ += 1 + static_cast<int64_t>(paths.size());
    if (count_ > kMostPatterns) {
      throw InputError("{}: lists more than {} paths. Name the files with data_files.", readme_, kMostPatterns);
    }
    if (!paths.IsSequence()) return patterns.push_back(paths.as<std::string>());
    for (const auto& path : paths) patterns.push_back(path.as<std::string>());
  }

  std::string readme_;
  int64_t count_ = 0;
};

}  // namespace

std::vector<Subset> read_subsets(const std::filesystem::path& readme) {
  const std::string entry = configs_entry(readme);
  std::vector<Subset> subsets;
  if (entry.empty()) return subsets;
  try {
    CardReader reader(readme);
    const YAML::Node card = YAML::Load(entry);
    for (const auto& config : card["configs"]) {
      if (config.IsMap()) subsets.push_back(reader.subset(config));  // Old cards list bare names.
    }
  } catch (const YAML::Exception& failure) {
    throw InputError("{}: its `configs` cannot be read ({}). Fix them, or name the files with data_files.",
                     readme.string(), failure.msg);
  }
  return subsets;
}

}  // namespace preftune::data
