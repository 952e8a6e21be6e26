#include "hub/commits.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/ascii.h"
#include "hub/cache.h"

namespace preftune::hub {

std::optional<std::string> HubCommits::find(const std::string& repository, const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const auto known = revisions_.find(repository);
  if (known == revisions_.end() || !known->second.contains(revision)) return std::nullopt;
  return known->second.at(revision).commit;
}

bool HubCommits::add(const std::string& repository, const std::string& revision, const std::string& commit,
                     bool is_current) {
  if (!is_commit(revision)) revisions_[repository].try_emplace(revision, Resolved{commit, is_current});
  return used_.insert(fmt::format("{} at {}", repository, commit)).second;
}

std::vector<std::string> HubCommits::current_revisions(const std::string& repository, const std::string& commit) const {
  std::vector<std::string> names;
  if (!revisions_.contains(repository)) return names;
  for (const auto& [name, resolved] : revisions_.at(repository)) {
    if (resolved.is_current && resolved.commit == commit) names.push_back(name);
  }
  return names;
}

bool HubCommits::has_used(const std::string& repository) const {
  return std::ranges::any_of(used_, [&](const std::string& used) { return used.starts_with(repository + " at "); });
}

std::string HubCommits::note() const {
  std::string text;
  for (const auto& [repository, revisions] : revisions_) {
    for (const auto& [name, resolved] : revisions) text += fmt::format("{} {} {}\n", resolved.commit, repository, name);
  }
  return text;
}

void HubCommits::resume(const std::string& note) {
  *this = {};
  is_resumed_ = true;
  for (std::string_view rest = note; !rest.empty();) {
    std::string_view line = take_until(rest, '\n');
    const std::string commit(take_until(line, ' '));
    const std::string repository(take_until(line, ' '));
    if (is_commit(commit)) revisions_[repository][std::string(line)] = {commit};
  }
}

HubCommits& hub_commits() {
  static HubCommits commits;
  return commits;
}

}  // namespace preftune::hub
