#include "io/hub.h"

#include <algorithm>
#include <array>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/paths.h"
#include "io/adapter.h"
#include "io/hub_cache.h"
#include "io/hub_client.h"
#include "io/model_files.h"
#include "io/model_weights.h"

namespace preftune {
namespace fs = std::filesystem;
namespace {

// A snapshot counts as holding the tokenizer when it has these, or knows them to be absent. Other programs cache only
// the files that they use, so the rest cannot be insisted on.
constexpr std::array kTokenizerFiles{"tokenizer_config.json", "tokenizer.json"};

std::set<std::string> shards_in(const fs::path& index) {
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : read_weights_index(index)) shards.insert(shard);
  return shards;
}

bool offers_adapter(const HubListing& listing) {
  return listing.files.contains(kAdapterConfigFile) && listing.files.contains(kAdapterWeightsFile);
}

// Some parts of one revision of a model.
class Request {
 public:
  Request(const std::string& name, const std::string& revision, ModelParts parts)
      : name_(name), revision_(revision.empty() ? "main" : revision), parts_(parts), cache_(name, kHubModel) {
    check_hub_names(name, revision_, kHubModel);
  }

  std::optional<fs::path> cached() const {
    const std::optional<std::string> commit = cache_.commit_of(revision_);
    return commit && holds_parts(*commit) ? std::optional(cache_.snapshot(*commit)) : std::nullopt;
  }

  fs::path fetch() const {
    if (is_offline()) {
      if (const auto snapshot = cached()) return *snapshot;
      throw InputError(
          "{0}: is not a folder, {1} lacks some or all of its revision {2}, and HF_HUB_OFFLINE forbids a download. "
          "Unset that, and run `preftune fetch {0}` on a host that has a network.",
          name_, cache_.folder().parent_path().string(), revision_);
    }
    HubClient hub(name_, kHubModel);
    const HubListing listing = hub.list(revision_);
    check_offer(listing);
    for (const std::string& file : small_files(listing)) hub.fetch(cache_, listing.commit, file);
    for (const char* file : kModelFileNames) {
      if (!listing.files.contains(file)) cache_.mark_absent(listing.commit, file);
    }
    if (parts_ == ModelParts::kAll) fetch_weights(hub, listing);
    // Last, so that an update that breaks off leaves the revision at its old, whole snapshot.
    cache_.set_commit(revision_, listing.commit);
    return cache_.snapshot(listing.commit);
  }

 private:
  bool holds_parts(const std::string& commit) const {
    const auto holds = [&](const std::string& file) { return cache_.holds(commit, file); };
    const auto settled = [&](const char* file) { return holds(file) || cache_.knows_absent(commit, file); };
    if (!holds(kConfigFile) && !holds(kAdapterConfigFile)) return false;
    if (parts_ == ModelParts::kConfig) return true;
    if (!std::ranges::all_of(kTokenizerFiles, settled)) return false;
    if (parts_ == ModelParts::kTokenizer) return true;
    if (holds(kConfigFile)) {
      for (const WeightsFile& file : kWeightsFiles) {
        if (!holds(file.name)) continue;
        return !file.is_index || std::ranges::all_of(shards_in(cache_.snapshot(commit) / file.name), holds);
      }
      // Some adapters come with their base's config.json.
      if (!std::ranges::all_of(kWeightsFiles, settled, &WeightsFile::name)) return false;
    }
    return holds(kAdapterConfigFile) && holds(kAdapterWeightsFile);
  }

  void check_offer(const HubListing& listing) const {
    if (offers_adapter(listing)) return;
    const auto offers = [&](const char* file) { return listing.files.contains(file); };
    if (!offers(kConfigFile)) {
      throw InputError(
          "{}: has no config.json, nor {} with {}. Give a model in the format of transformers, or an adapter in "
          "PEFT's.",
          name_, kAdapterConfigFile, kAdapterWeightsFile);
    }
    if (parts_ == ModelParts::kAll && std::ranges::none_of(kWeightsFiles, offers, &WeightsFile::name)) {
      throw InputError(
          "{}: has no safetensors or PyTorch weights at revision {}. Give a revision that has, or load the model in "
          "transformers and call save_pretrained.",
          name_, revision_);
    }
  }

  // kTokenizerFiles come last, so that a download that breaks off is not taken for a whole tokenizer.
  std::vector<std::string> small_files(const HubListing& listing) const {
    std::vector<std::string> files;
    std::ranges::copy_if(listing.files, std::back_inserter(files), [&](const std::string& file) {
      if (file == kAdapterConfigFile) return offers_adapter(listing);
      return parts_ == ModelParts::kConfig ? file == kConfigFile : is_model_file(file);
    });
    std::ranges::stable_partition(files,
                                  [](const auto& file) { return std::ranges::count(kTokenizerFiles, file) == 0; });
    return files;
  }

  void fetch_weights(HubClient& hub, const HubListing& listing) const {
    if (offers_adapter(listing)) hub.fetch(cache_, listing.commit, kAdapterWeightsFile);
    for (const WeightsFile& file : kWeightsFiles) {
      if (listing.files.contains(file.name)) {
        hub.fetch(cache_, listing.commit, file.name);
        if (file.is_index) fetch_shards(hub, listing, file.name);
        return;
      }
      cache_.mark_absent(listing.commit, file.name);
    }
  }

  void fetch_shards(HubClient& hub, const HubListing& listing, const std::string& index) const {
    const std::set<std::string> shards = shards_in(cache_.snapshot(listing.commit) / index);
    for (const std::string& shard : shards) {
      if (!listing.files.contains(shard)) {
        throw InputError("{}: lacks {}, which its index lists. Give another revision.", name_, shard);
      }
    }
    for (const std::string& shard : shards) hub.fetch(cache_, listing.commit, shard);
  }

  std::string name_;
  std::string revision_;
  ModelParts parts_;
  HubCache cache_;
};

}  // namespace

fs::path fetch_model(const std::string& name, const std::string& revision) {
  return Request(name, revision, ModelParts::kAll).fetch();
}

std::optional<fs::path> find_model(const std::string& name_or_path, ModelParts parts) {
  if (is_folder(name_or_path)) return name_or_path;
  return is_repository_name(name_or_path) ? Request(name_or_path, "", parts).cached() : std::nullopt;
}

fs::path resolve_model(const std::string& name_or_path, const std::string& revision, ModelParts parts) {
  fs::path path = name_or_path;
  if (is_folder(path)) return path;
  if (is_here(path)) {
    throw InputError("{}: is a file. Give the folder that holds the model's config.json.", name_or_path);
  }
  if (!is_repository_name(name_or_path)) throw InputError("{}: no such folder. Check the path.", name_or_path);
  const Request request(name_or_path, revision, parts);
  if (const auto snapshot = request.cached()) return *snapshot;
  if (is_folder(path.parent_path())) {
    throw InputError("{0}: no such folder. Check the path or, if this is a name on the hub, run `preftune fetch {0}`.",
                     name_or_path);
  }
  return request.fetch();
}

}  // namespace preftune
