#include "hub/snapshot.h"

#include <map>

#include "base/log.h"
#include "base/paths.h"
#include "hub/commits.h"

namespace preftune::hub {
namespace fs = std::filesystem;
namespace {

// By repository, why the hub could not be asked. A node without a network then waits for it only once.
std::map<std::string, std::string>& earlier_obstacles() {
  static std::map<std::string, std::string> obstacles;
  return obstacles;
}

}  // namespace

HubSnapshot::HubSnapshot(std::string name, const std::string& revision, const HubKind& kind, HubUse use)
    : name_(std::move(name)),
      revision_(revision.empty() ? "main" : revision),
      kind_(kind),
      use_(use),
      cache_(name_, kind) {
  check_hub_names(name_, revision_, kind);
  if (earlier_obstacles().contains(repository())) obstacle_ = earlier_obstacles().at(repository());
  if (use == HubUse::kNever) obstacle_ = "the hub is not asked";
  if (is_offline()) obstacle_ = "HF_HUB_OFFLINE forbids asking the hub";
  find_commit();
  listing_ = cache_.listing(commit_);
  if (listing_ && use != HubUse::kAlways) return;
  ask_hub(is_folder(folder()), [&] { listing_ = client().list(commit_); });
  if (listing_) write_to_cache([&] { cache_.keep_listing(commit_, *listing_); });
}

void HubSnapshot::find_commit() {
  HubCommits& commits = hub_commits();
  std::optional<std::string> commit = commits.find(repository(), revision_);
  const std::optional<std::string> cached = cache_.commit_of(revision_);
  bool is_current = false;
  if (!commit && !(cached && commits.is_resumed())) {
    ask_hub(cached.has_value(), [&] { commit = client().commit_of(revision_); });
    is_current = commit.has_value();
  }
  if (!commit && !cached) refuse_as_incomplete("it has no snapshot");
  commit_ = commit ? *commit : *cached;
  if (use_ == HubUse::kNever || !commits.add(repository(), revision_, commit_, is_current)) return;
  const std::string source = commit           ? ""
                             : can_download() ? ", as the cache has it"
                                              : ", as the cache has it, since " + obstacle_;
  log_info("hub        {} {} at {}commit {}{}", kind_.noun, name_, is_commit(revision_) ? "" : revision_ + ", ",
           commit_, source);
}

void HubSnapshot::ask_hub(bool cache_may_do, const std::function<void()>& ask) {
  if (!can_download()) return;
  try {
    ask();
  } catch (const Error&) {
    if (!cache_may_do || use_ == HubUse::kAlways || !client_ || client_->last_fault().empty()) throw;
    obstacle_ = earlier_obstacles()[repository()] =
        fmt::format("the hub could not be asked ({})", client_->last_fault());
  }
}

// A site's shared cache may be read-only, and a job needs none of what is written here.
void HubSnapshot::write_to_cache(const std::function<void()>& write) const {
  try {
    if (can_download()) write();
  } catch (const Error&) {
    if (use_ == HubUse::kAlways) throw;
  }
}

HubClient& HubSnapshot::client() { return client_ ? *client_ : client_.emplace(name_, kind_); }

bool HubSnapshot::holds(const std::string& file) const {
  if (!cache_.holds(commit_, file)) return false;
  const std::optional<int64_t> bytes = listing_ && listing_->contains(file) ? listing_->at(file) : std::nullopt;
  return !bytes || static_cast<int64_t>(fs::file_size(folder() / file)) == *bytes;
}

bool HubSnapshot::knows_absent(const std::string& file) const {
  return listing_ ? !listing_->contains(file) : cache_.knows_absent(commit_, file);
}

void HubSnapshot::mark_absent(const std::string& file) const {
  write_to_cache([&] { cache_.mark_absent(commit_, file); });
}

fs::path HubSnapshot::get(const std::string& file) {
  const bool is_held = holds(file);
  if (!is_held && !can_download()) refuse_as_incomplete(file + " is missing or cut short");
  // Where the listing has no sizes, only the hub can tell that a file is whole.
  if (!is_held || (use_ == HubUse::kAlways && can_download() && !listing_.value().at(file)))
    client().fetch(cache_, commit_, file);
  return folder() / file;
}

void HubSnapshot::update_ref() const {
  for (const std::string& revision : hub_commits().current_revisions(repository(), commit_))
    write_to_cache([&] { cache_.set_commit(revision, commit_); });
}

void HubSnapshot::refuse_as_incomplete(const std::string& lack) const {
  const bool may_be_whole = !commit_.empty() && !listing_ && is_folder(folder());
  throw InputError(
      "{0}: is not a file or folder, {1} lacks some or all of its revision {2} ({3}), and {4}. Check the path, or run "
      "`preftune fetch {0}{5}` for the same revision{6} on a host that has a network.{7}",
      name_, cache_.folder().parent_path().string(), revision_, lack, obstacle_, kind_.flag,
      *kind_.flag == '\0' ? "" : ", subset and splits",
      may_be_whole ? fmt::format(" If you know that nothing is missing, name the folder {}.", folder().string()) : "");
}

}  // namespace preftune::hub
