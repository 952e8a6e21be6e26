// The commits for which the hub's branches and tags stand in this process. Each is looked up once, so all parts of a
// model or a data set come from one commit, and a checkpoint keeps them for the job that resumes it.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace preftune::hub {

inline constexpr const char* kHubCommitsNote = "hub_commits";

// A `repository` is its kind and its name: "models/owner/name". For one thread.
class HubCommits {
 public:
  std::optional<std::string> find(const std::string& repository, const std::string& revision) const;
  // `is_current`: the hub itself has just said so. Returns whether the repository is new at this commit.
  bool add(const std::string& repository, const std::string& revision, const std::string& commit, bool is_current);
  // Those of which the hub has just said that they stand for this commit.
  std::vector<std::string> current_revisions(const std::string& repository, const std::string& commit) const;

  // Each repository and commit that has been used: "models/owner/name at COMMIT".
  const std::set<std::string>& used() const { return used_; }
  bool has_used(const std::string& repository) const;

  // For a checkpoint: a line for each revision. Empty if the hub was not used.
  std::string note() const;
  // Takes a checkpoint's commits. A revision that its note lacks stays at the commit that the cache has for it.
  void resume(const std::string& note);
  bool is_resumed() const { return is_resumed_; }

 private:
  struct Resolved {
    std::string commit;
    bool is_current = false;
  };

  std::map<std::string, std::map<std::string, Resolved>> revisions_;  // By repository, then by revision.
  std::set<std::string> used_;
  bool is_resumed_ = false;
};

HubCommits& hub_commits();

}  // namespace preftune::hub
