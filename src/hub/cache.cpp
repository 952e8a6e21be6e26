#include "hub/cache.h"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/environment.h"
#include "base/error.h"
#include "base/files.h"
#include "base/home_folder.h"
#include "base/log.h"
#include "base/paths.h"

namespace preftune::hub {
namespace fs = std::filesystem;
namespace {

constexpr const char* kOurListings = ".preftune";

// Of huggingface_hub's format, ours has only the sizes. A file that cannot be read as one is as good as none.
std::optional<HubListing> read_listing(const fs::path& path) {
  if (!is_plain_file(path)) return std::nullopt;
  try {
    const auto tree = nlohmann::json::parse(read_file(path));
    if (tree.at("format_version") != 1 || !tree.at("files").is_object()) return std::nullopt;
    HubListing listing;
    for (const auto& [name, file] : tree.at("files").items()) {
      const auto& size = file.at("size");
      if (io::is_inner_path(name)) listing[name] = size.is_null() ? std::nullopt : std::optional(size.get<int64_t>());
    }
    return listing;
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

bool is_name_part(std::string_view part) {
  const auto is_word = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  const auto is_allowed = [&](char letter) { return is_word(letter) || letter == '-' || letter == '.'; };
  return !part.empty() && is_word(part.front()) && is_word(part.back()) && std::ranges::all_of(part, is_allowed) &&
         part.find("--") == part.npos && part.find("..") == part.npos;
}

}  // namespace

fs::path expanded_hub_path(std::string_view path) {
  std::string text = expand_home(path);
  for (size_t at = 0; (at = text.find('$', at)) != std::string::npos;) {
    const size_t braces = text[at + 1] == '{' ? 1 : 0;
    size_t end = at + 1 + braces;
    while (std::isalnum(static_cast<unsigned char>(text[end])) != 0 || text[end] == '_') ++end;
    const char* value = std::getenv(text.substr(at + 1 + braces, end - at - 1 - braces).c_str());
    if (value == nullptr || (braces == 1 && text[end] != '}')) {
      at = end;  // As in Python, a variable that is not set stays as it is written.
    } else {
      text.replace(at, end + braces - at, value);
      at += std::strlen(value);
    }
  }
  return fs::absolute(text.empty() ? "." : text);
}

fs::path hub_home() {
  if (const auto home = first_variable({"HF_HOME"})) return expanded_hub_path(*home);
  return expanded_hub_path(first_variable({"XDG_CACHE_HOME"}).value_or("~/.cache")) / "huggingface";
}

bool is_offline() { return is_switched_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}); }

bool is_repository_name(std::string_view name) {
  const size_t slash = name.find('/');
  return is_name_part(name.substr(0, slash)) && (slash == name.npos || is_name_part(name.substr(slash + 1)));
}

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

bool is_in_hub_cache(const std::string& repository, const HubKind& kind) {
  const bool has_cache =
      first_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME"}).has_value();
  return has_cache && is_folder(HubCache(repository, kind).folder());
}

void check_hub_names(const std::string& repository, const std::string& revision, const HubKind& kind) {
  if (!is_repository_name(repository)) {
    throw InputError("{}: is not a name on the hub. Give one as owner/{}.", repository, kind.example);
  }
  if (!io::is_inner_path(revision))
    throw InputError("\"{}\" is not a revision. Give a branch, tag or commit.", revision);
}

HubCache::HubCache(const std::string& repository, const HubKind& kind) {
  std::string name = fmt::format("{}--{}", kind.plural, repository);
  if (const size_t slash = name.find('/'); slash != name.npos) name.replace(slash, 1, "--");
  const auto root = first_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
  folder_ = (root ? expanded_hub_path(*root) : hub_home() / "hub") / name;
}

std::optional<std::string> HubCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  if (!fs::is_regular_file(folder_ / "refs" / revision)) return std::nullopt;
  std::string commit = read_file(folder_ / "refs" / revision);
  commit.resize(std::min(commit.size(), commit.find('\n')));
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

bool HubCache::holds(const std::string& commit, const std::string& name) const {
  return fs::is_regular_file(snapshot(commit) / name);
}

bool HubCache::knows_absent(const std::string& commit, const std::string& name) const {
  return fs::exists(folder_ / ".no_exist" / commit / name);
}

std::optional<HubListing> HubCache::listing(const std::string& commit) const {
  std::optional<HubListing> ours = read_listing(folder_ / kOurListings / (commit + ".json"));
  return ours ? ours : read_listing(folder_ / "trees" / (commit + ".json"));
}

void HubCache::keep_listing(const std::string& commit, const HubListing& listing) const {
  nlohmann::json files = nlohmann::json::object();
  for (const auto& [name, bytes] : listing) files[name]["size"] = bytes ? nlohmann::json(*bytes) : nlohmann::json();
  io::make_folder(snapshot(commit));  // To huggingface_hub, a repository without one is damaged.
  io::make_folder(folder_ / kOurListings);
  write_file(folder_ / kOurListings / (commit + ".json"),
             nlohmann::json{{"format_version", 1}, {"files", files}}.dump());
}

void HubCache::set_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path path = folder_ / "refs" / revision;
  io::make_folder(path.parent_path());
  write_file(path, commit);
}

void HubCache::mark_absent(const std::string& commit, const std::string& name) const {
  if (knows_absent(commit, name)) return;
  const fs::path path = folder_ / ".no_exist" / commit / name;
  io::make_folder(path.parent_path());
  const io::File marker(path, io::File::Mode::kWrite);
}

void HubCache::link(const std::string& commit, const std::string& name, const std::string& etag) const {
  const fs::path path = snapshot(commit) / name;
  const fs::path target = blob(etag).lexically_relative(path.parent_path());
  io::make_folder(path.parent_path());
  std::error_code failure;
  if (fs::read_symlink(path, failure) == target) return;
  io::remove_path(path);
  fs::create_symlink(target, path, failure);
  if (!failure || holds(commit, name)) return;
  // Some file systems have no links.
  const fs::path copy = blob(etag).concat(".copy");
  fs::copy_file(blob(etag), copy, fs::copy_options::overwrite_existing, failure);
  if (failure) throw Error("{}: cannot be written ({}).", path.string(), failure.message());
  publish(copy, path);
}

io::File HubCache::lock_blob(const std::string& etag) const {
  const fs::path locks = folder_.parent_path() / ".locks" / folder_.filename();
  io::make_folder(locks);
  io::make_folder(blob(etag).parent_path());
  io::File file(locks / (etag + ".lock"), io::File::Mode::kGroupLock);
  if (!file.lock(/*wait=*/false)) {
    log_info("waiting for another process, which holds {}", file.path().string());
    file.lock(/*wait=*/true);
  }
  return file;
}

}  // namespace preftune::hub
