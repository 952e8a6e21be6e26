// One revision of a data set on the hub, through the cache that huggingface_hub also uses. Errors are as in hub.h.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "hub/snapshot.h"

namespace preftune::hub {

class HubDataset {
 public:
  static bool is_cached(const std::string& name);  // Any part of any revision.

  // With `refresh`, a hub that cannot be asked is an error, whatever the cache holds.
  HubDataset(const std::string& name, const std::string& revision, bool refresh);

  const std::set<std::string>& files() const { return files_; }
  // False if another program filled the cache and the hub cannot be asked. files() are then the cached ones.
  bool knows_all_files() const { return snapshot_.listing().has_value(); }

  std::filesystem::path get(const std::string& file) { return snapshot_.get(file); }
  const HubSnapshot& snapshot() const { return snapshot_; }

 private:
  HubSnapshot snapshot_;
  std::set<std::string> files_;
};

}  // namespace preftune::hub
