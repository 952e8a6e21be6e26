#include "io/hub_cache.h"

#include <algorithm>
#include <cctype>

#include "base/ascii.h"
#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "io/environment.h"

namespace preftune {
namespace fs = std::filesystem;
namespace {

fs::path expand_home(const std::string& path) {
  if (path != "~" && !path.starts_with("~/")) return fs::absolute(path);
  const auto home = first_variable({"HOME"});
  if (!home) throw InputError("The hub's cache cannot be found, because HOME is not set. Set HF_HOME.");
  return fs::absolute(*home + path.substr(1));
}

bool is_name_part(std::string_view part) {
  const auto is_word = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  const auto is_allowed = [&](char letter) { return is_word(letter) || letter == '-' || letter == '.'; };
  return !part.empty() && is_word(part.front()) && is_word(part.back()) && std::ranges::all_of(part, is_allowed) &&
         part.find("--") == part.npos && part.find("..") == part.npos;
}

}  // namespace

fs::path hub_home() {
  if (const auto home = first_variable({"HF_HOME"})) return expand_home(*home);
  return expand_home(first_variable({"XDG_CACHE_HOME"}).value_or("~/.cache")) / "huggingface";
}

bool is_offline() {
  const std::string value = lower_case(first_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

bool is_repository_name(std::string_view name) {
  const size_t slash = name.find('/');
  return is_name_part(name.substr(0, slash)) && (slash == name.npos || is_name_part(name.substr(slash + 1)));
}

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

void check_hub_names(const std::string& repository, const std::string& revision, const HubKind& kind) {
  if (!is_repository_name(repository)) {
    throw InputError("{}: is not a name on the hub. Give one as owner/{}.", repository, kind.example);
  }
  if (!is_inner_path(revision)) throw InputError("\"{}\" is not a revision. Give a branch, tag or commit.", revision);
}

HubCache::HubCache(const std::string& repository, const HubKind& kind) {
  std::string name = fmt::format("{}--{}", kind.plural, repository);
  if (const size_t slash = name.find('/'); slash != name.npos) name.replace(slash, 1, "--");
  const auto root = first_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
  folder_ = (root ? expand_home(*root) : hub_home() / "hub") / name;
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

void HubCache::set_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path path = folder_ / "refs" / revision;
  make_folder(path.parent_path());
  write_file(path, commit);
}

void HubCache::mark_absent(const std::string& commit, const std::string& name) const {
  if (knows_absent(commit, name)) return;
  const fs::path path = folder_ / ".no_exist" / commit / name;
  make_folder(path.parent_path());
  const File marker(path, File::Mode::kWrite);
}

void HubCache::link(const std::string& commit, const std::string& name, const std::string& etag) const {
  const fs::path path = snapshot(commit) / name;
  const fs::path target = blob(etag).lexically_relative(path.parent_path());
  make_folder(path.parent_path());
  std::error_code failure;
  if (fs::read_symlink(path, failure) == target) return;
  remove_path(path);
  fs::create_symlink(target, path, failure);
  if (!failure || holds(commit, name)) return;
  // Some file systems have no links.
  const fs::path copy = blob(etag).concat(".copy");
  fs::copy_file(blob(etag), copy, fs::copy_options::overwrite_existing, failure);
  if (failure) throw Error("{}: cannot be written ({}).", path.string(), failure.message());
  publish(copy, path);
}

File HubCache::lock_blob(const std::string& etag) const {
  const fs::path locks = folder_.parent_path() / ".locks" / folder_.filename();
  make_folder(locks);
  make_folder(blob(etag).parent_path());
  File file(locks / (etag + ".lock"), File::Mode::kWrite);
  if (!file.lock(/*wait=*/false)) {
    log_info("waiting for another process, which holds {}", file.path().string());
    file.lock(/*wait=*/true);
  }
  return file;
}

}  // namespace preftune
