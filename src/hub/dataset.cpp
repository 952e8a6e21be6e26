#include "hub/dataset.h"

#include "base/paths.h"

namespace preftune::hub {
namespace fs = std::filesystem;
namespace {

HubSnapshot dataset_snapshot(const std::string& name, const std::string& revision, bool refresh) {
  try {
    return {name, revision, kHubDataset, refresh ? HubUse::kAlways : HubUse::kIfReachable};
  } catch (const InputError&) {
    throw;
  } catch (const Error& failure) {
    if (refresh) throw;
    throw InputError("{}: no such file or folder. Check the path. As a name on the hub, {}", name, failure.what());
  }
}

}  // namespace

bool HubDataset::is_cached(const std::string& name) { return is_in_hub_cache(name, kHubDataset); }

HubDataset::HubDataset(const std::string& name, const std::string& revision, bool refresh)
    : snapshot_(dataset_snapshot(name, revision, refresh)) {
  if (const std::optional<HubListing>& listing = snapshot_.listing()) {
    for (const auto& [file, bytes] : *listing) files_.insert(file);
  } else if (const fs::path folder = snapshot_.folder(); is_folder(folder)) {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
      if (entry.is_regular_file()) files_.insert(entry.path().lexically_relative(folder).string());
    }
  }
}

}  // namespace preftune::hub
