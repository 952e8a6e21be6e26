#include "io/hub_dataset.h"

#include <fmt/ranges.h>

#include <sstream>

#include "base/files.h"
#include "base/log.h"
#include "base/paths.h"
#include "io/environment.h"

namespace preftune {
namespace fs = std::filesystem;

bool HubDataset::is_cached(const std::string& name) {
  const bool has_cache =
      first_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME"}).has_value();
  return has_cache && is_folder(HubCache(name, kHubDataset).folder());
}

HubDataset::HubDataset(std::string name, const std::string& revision, bool refresh)
    : name_(std::move(name)),
      revision_(revision.empty() ? "main" : revision),
      refresh_(refresh && !is_offline()),
      cache_(name_, kHubDataset) {
  check_hub_names(name_, revision_, kHubDataset);
  if (refresh_) {
    list_from_hub(revision_);
    return;
  }
  listing_.commit = cache_.commit_of(revision_).value_or("");
  if (!listing_.commit.empty()) list_from_cache();
  const bool is_usable = !listing_.files.empty();
  if (knows_all_files_ || (is_usable && is_offline())) return;
  try {
    list_from_hub(is_usable ? listing_.commit : revision_);
    settle();
  } catch (const Error& failure) {
    if (is_usable) {
      log_warning("{}: the hub did not give its list of files, so those in the cache are taken for all", name_);
      return;
    }
    if (dynamic_cast<const InputError*>(&failure) != nullptr) throw;
    throw InputError("{}: no such file or folder. Check the path. As a name on the hub, {}", name_, failure.what());
  }
}

fs::path HubDataset::listing_file() const { return cache_.folder() / ".preftune" / listing_.commit; }

void HubDataset::list_from_cache() {
  knows_all_files_ = fs::is_regular_file(listing_file());
  if (knows_all_files_) {
    std::istringstream lines(read_file(listing_file()));
    for (std::string file; std::getline(lines, file);) {
      if (is_inner_path(file)) listing_.files.insert(file);
    }
  } else if (const fs::path snapshot = cache_.snapshot(listing_.commit); fs::is_directory(snapshot)) {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot)) {
      if (entry.is_regular_file()) listing_.files.insert(entry.path().lexically_relative(snapshot).string());
    }
  }
}

void HubDataset::list_from_hub(const std::string& revision) {
  listing_ = client().list(revision);
  knows_all_files_ = true;
  make_folder(cache_.snapshot(listing_.commit));
  make_folder(listing_file().parent_path());
  write_file(listing_file(), fmt::format("{}\n", fmt::join(listing_.files, "\n")));
}

HubClient& HubDataset::client() {
  if (is_offline()) {
    throw InputError(
        "{0}: is not a file or folder, {1} lacks some or all of what is needed of its revision {2}, and HF_HUB_OFFLINE "
        "forbids a download. Check the path, or unset that and run `preftune fetch {0} --dataset` with the same subset "
        "and splits on a host that has a network.",
        name_, cache_.folder().parent_path().string(), revision_);
  }
  return client_ ? *client_ : client_.emplace(name_, kHubDataset);
}

fs::path HubDataset::get(const std::string& file) {
  require(listing_.files.contains(file), "a file that is asked for is in the listing");
  if (refresh_ || !cache_.holds(listing_.commit, file)) client().fetch(cache_, listing_.commit, file);
  return cache_.snapshot(listing_.commit) / file;
}

fs::path HubDataset::settle() const {
  cache_.set_commit(revision_, listing_.commit);
  return cache_.snapshot(listing_.commit);
}

}  // namespace preftune
