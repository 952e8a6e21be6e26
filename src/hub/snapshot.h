// One commit of a repository on the hub, as far as the cache holds it. A snapshot's folder may lack any file, so only
// the commit's list of files, which is cached too, shows that it is complete. Errors are as in hub.h.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "hub/client.h"

namespace preftune::hub {

enum class HubUse : uint8_t {
  kNever,
  kIfReachable,  // Where the hub cannot be asked, the cache's commit is taken.
  kAlways,       // Unless HF_HUB_OFFLINE is set.
};

class HubSnapshot {
 public:
  // Finds the revision's commit, logs it, and gets that commit's list of files.
  HubSnapshot(std::string name, const std::string& revision, const HubKind& kind, HubUse use);

  std::filesystem::path folder() const { return cache_.snapshot(commit_); }
  const std::string& revision() const { return revision_; }
  // Unset if another program has filled the cache and the hub cannot be asked.
  const std::optional<HubListing>& listing() const { return listing_; }
  bool can_download() const { return obstacle_.empty(); }

  bool holds(const std::string& file) const;  // At the size that the listing gives.
  bool knows_absent(const std::string& file) const;
  // Of a file that the listing lacks. transformers reads these marks when it is offline.
  void mark_absent(const std::string& file) const;

  // Downloads the file, unless the snapshot holds it.
  std::filesystem::path get(const std::string& file);

  // Whether the cache has any commit for the revision. A job without a network takes that one.
  bool has_ref() const { return cache_.commit_of(revision_).has_value(); }
  // Points the revision at this commit. It comes last, so that an update that breaks off leaves the old one in use.
  void update_ref() const;

  // Throws InputError. `lack` says what is missing, or may be.
  [[noreturn]] void refuse_as_incomplete(const std::string& lack) const;

 private:
  std::string repository() const { return fmt::format("{}/{}", kind_.plural, name_); }
  HubClient& client();
  void find_commit();
  void ask_hub(bool cache_may_do, const std::function<void()>& ask);
  void write_to_cache(const std::function<void()>& write) const;

  std::string name_;
  std::string revision_;
  HubKind kind_;
  HubUse use_;
  HubCache cache_;
  std::string obstacle_;  // Why the hub is not asked. Empty if it can be.
  std::string commit_;
  std::optional<HubListing> listing_;
  std::optional<HubClient> client_;
};

}  // namespace preftune::hub
