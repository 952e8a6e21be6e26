#include "cli/dialects/trackers.h"

#include <fmt/ranges.h>

#include <set>

#include "base/ascii.h"

namespace preftune::cli {
namespace {

void add_trackers(Draft& draft, const Entry& entry, std::set<std::string> trackers, bool replaces) {
  if (!replaces) {
    for (const std::string& chosen : split_words(draft.value("report_to").text)) trackers.insert(chosen);
  }
  draft.set(entry, "report_to", fmt::to_string(fmt::join(trackers, " ")));
}

}  // namespace

void choose_trackers(Draft& draft, const Entry& entry) {
  if (entry.key.starts_with("use_")) {
    if (!entry.is_off()) add_trackers(draft, entry, {entry.key.substr(4)}, false);
    return;
  }
  std::set<std::string> trackers;
  std::vector<std::string> others;
  for (const YamlValue& item : entry.as_list()) {
    for (const std::string& name : split_list(entry.part(item).word())) {
      if (is_listed("tensorboard wandb mlflow all", name)) {
        trackers.insert(name == "all" ? "tensorboard" : name);
      } else if (!is_listed("none false", name)) {
        others.push_back(name);
      }
    }
  }
  add_trackers(draft, entry, trackers, entry.is_flag);
  if (!others.empty()) {
    draft.note(fmt::format("{}: nothing is sent to {}. The trackers here are wandb, mlflow and tensorboard", entry.key,
                           fmt::join(others, ", ")));
  }
}

void set_tracker_project(Draft& draft, const Entry& entry) {
  if (entry.is_empty()) return;
  draft.set(entry, entry.key, entry, Force::kStated);
  add_trackers(draft, entry, {entry.key.substr(0, entry.key.find('_'))}, false);
}

}  // namespace preftune::cli
