// One repository in huggingface_hub's cache: refs/ maps revisions to commits, snapshots/COMMIT/ holds links into
// blobs/, and .no_exist/COMMIT/ marks the files that a commit is known to lack. A commit's list of files is in trees/
// if huggingface_hub has cached it, and in .preftune/ if we have.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "io/file.h"

namespace preftune::hub {

// What differs between the repositories of models and those of data sets.
struct HubKind {
  const char* plural;  // As in the cache and the API.
  const char* prefix;  // Of its files' URLs.
  const char* noun;
  const char* example;  // Of the second half of a name.
  const char* flag;     // Of `preftune fetch`.
};
constexpr HubKind kHubModel{"models", "", "model", "model", ""};
constexpr HubKind kHubDataset{"datasets", "/datasets", "data set", "dataset", " --dataset"};

// A commit's files, each with its size if the hub gave one.
using HubListing = std::map<std::string, std::optional<int64_t>>;

// A path from a variable, with "~", $NAME and ${NAME} expanded as in huggingface_hub.
std::filesystem::path expanded_hub_path(std::string_view path);

std::filesystem::path hub_home();  // HF_HOME, or its default.
bool is_offline();                 // HF_HUB_OFFLINE, or its older name.

bool is_repository_name(std::string_view name);  // "name" or "owner/name"
bool is_hex(std::string_view text, size_t digits);
inline bool is_commit(std::string_view revision) { return is_hex(revision, 40); }

bool is_in_hub_cache(const std::string& repository, const HubKind& kind);  // Any part of any revision.

// Throws InputError unless both can become paths.
void check_hub_names(const std::string& repository, const std::string& revision, const HubKind& kind);

// Names, commits and etags become paths, so the caller has checked those that came from outside.
class HubCache {
 public:
  HubCache(const std::string& repository, const HubKind& kind);

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  std::filesystem::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }

  std::optional<std::string> commit_of(const std::string& revision) const;
  bool holds(const std::string& commit, const std::string& name) const;
  bool knows_absent(const std::string& commit, const std::string& name) const;
  std::optional<HubListing> listing(const std::string& commit) const;

  void keep_listing(const std::string& commit, const HubListing& listing) const;
  void set_commit(const std::string& revision, const std::string& commit) const;
  void mark_absent(const std::string& commit, const std::string& name) const;
  void link(const std::string& commit, const std::string& name, const std::string& etag) const;

  // Waits for other processes that download this blob, and keeps them out while the result lives.
  io::File lock_blob(const std::string& etag) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace preftune::hub
