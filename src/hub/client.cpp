#include "hub/client.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <thread>

#include "base/environment.h"
#include "base/files.h"
#include "base/log.h"
#include "base/percent_encoding.h"
#include "io/digest.h"

namespace preftune::hub {
namespace fs = std::filesystem;
namespace {

constexpr int kMaxAttempts = 6;
constexpr double kFirstPauseSeconds = 0.5;
constexpr int64_t kLongestPauseSeconds = 300;
constexpr long kDefaultPatienceSeconds = 30;
constexpr int64_t kMaxListingBytes = 100'000'000;
constexpr size_t kMostReliableSiblings = 1000;
constexpr int64_t kLargestHttpFile = 50'000'000'000;  // The hub gives a larger one only to a client of Xet.

std::optional<int64_t> leading_count(std::string_view text) {
  int64_t count = 0;
  const bool parsed = std::from_chars(text.data(), text.data() + text.size(), count).ec == std::errc();
  return parsed && count >= 0 ? std::optional(count) : std::nullopt;
}

bool withholds_token() { return is_switched_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}); }

std::string find_token() {
  if (withholds_token()) return "";
  if (const auto token = first_variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})) return *token;
  const auto named = first_variable({"HF_TOKEN_PATH"});
  if (!named && !first_variable({"HF_HOME", "XDG_CACHE_HOME", "HOME"})) return "";
  const fs::path path = named ? expanded_hub_path(*named) : hub_home() / "token";
  return fs::exists(path) ? read_file(path) : "";
}

long patience_seconds() {
  const auto text = first_variable({"HF_HUB_DOWNLOAD_TIMEOUT"});
  const int64_t seconds = text ? leading_count(*text).value_or(0) : kDefaultPatienceSeconds;
  if (seconds == 0) throw InputError("HF_HUB_DOWNLOAD_TIMEOUT is \"{}\". Set it to 1 or more seconds.", *text);
  return std::min<int64_t>(seconds, UINT16_MAX);
}

bool may_pass(long status) {
  return status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
}

std::optional<int64_t> requested_pause(const HttpReply& reply) {
  const std::string limit = reply.header("ratelimit");
  const size_t at = limit.find(";t=");
  return leading_count(reply.status == 429 && at != limit.npos ? limit.substr(at + 3) : reply.header("retry-after"));
}

// The query of the next page, from a header such as `<https://host/path?cursor=x>; rel="next"`. Only that is taken,
// since a mirror may leave the hub's own host in the link. Empty on the last page.
std::string next_page_query(const std::string& links) {
  const size_t next = std::min(links.find("rel=\"next\""), links.find("rel=next"));
  if (next == links.npos) return "";
  const size_t end = links.rfind('>', next);
  const size_t query = links.find('?', links.rfind('<', next));
  if (end == links.npos || query > end) throw Error("the hub's link to the next page of files has no query: {}", links);
  return links.substr(query, end - query);
}

bool has_right_hash(const io::File& file, const std::string& etag) {
  if (is_hex(etag, 64)) return io::sha256(file) == etag;
  if (is_hex(etag, 40)) return io::git_blob_id(file) == etag;
  log_warning("{}: the server gave no hash, so only the size is checked", file.path().string());
  return true;
}

}  // namespace

HubClient::HubClient(std::string repository, const HubKind& kind)
    : repository_(std::move(repository)),
      kind_(kind),
      token_(find_token()),
      http_(first_variable({"HF_ENDPOINT"}).value_or("https://huggingface.co"), token_, patience_seconds()) {}

HttpReply HubClient::persist(const std::string& subject, const std::function<HttpReply()>& attempt,
                             const std::function<int64_t()>& progress) {
  int64_t kept = progress ? progress() : 0;
  for (int failures = 1;; ++failures) {
    std::string& fault = last_fault_;
    std::optional<int64_t> pause;
    try {
      HttpReply reply = attempt();
      reached_ = true;
      fault = reply.status < 400 ? "" : fmt::format("HTTP status {}", reply.status);
      if (!may_pass(reply.status)) return reply;
      pause = requested_pause(reply);
    } catch (const NetworkError& failure) {
      fault = failure.what();
    }
    // A host that has never answered most likely has no route to the hub, and should say so at once.
    if (!reached_) {
      throw Error(
          "{0}: cannot be downloaded, because {1} cannot be reached ({2}). Run `preftune fetch {0}{3}` on a host "
          "that has a network, or set https_proxy.",
          repository_, http_.origin(), fault, kind_.flag);
    }
    if (progress && progress() > kept) {
      kept = progress();
      failures = 1;
    }
    if (failures == kMaxAttempts) {
      throw Error("{}: {} failed {} times ({}). Run again to go on from here.", repository_, subject, failures, fault);
    }
    const double seconds = pause ? static_cast<double>(std::min(*pause, kLongestPauseSeconds))
                                 : kFirstPauseSeconds * (1 << (failures - 1));
    log_warning("{}: {} failed ({}); trying again in {} s", repository_, subject, fault, seconds);
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  }
}

void HubClient::check_granted(const std::string& subject, const HttpReply& reply) const {
  if (reply.status < 400) return;
  const std::string code = reply.header("x-error-code");
  const char* token_fix = withholds_token() ? "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps your token back"
                          : token_.empty()  ? "set HF_TOKEN"
                                            : "check that your token gives access to it";
  if (code == "GatedRepo") {
    throw InputError("{}: is a gated {}. Accept its terms on its page of the hub, and {}.", repository_, kind_.noun,
                     token_fix);
  }
  if (code == "RevisionNotFound") {
    throw InputError("{}: has no {}. Give one of its branches, tags or commits.", repository_, subject);
  }
  if (code != "EntryNotFound" && (reply.status == 401 || reply.status == 403 || reply.status == 404)) {
    throw InputError(
        "{}: is not a folder, and {} does not give out its {} (HTTP status {}). Check the spelling. If the {} is "
        "private, {}.",
        repository_, http_.origin(), subject, reply.status, kind_.noun, token_fix);
  }
  throw Error("{}: {} was refused with HTTP status {}. Try again later.", repository_, subject, reply.status);
}

HttpReply HubClient::get_text(const std::string& subject, const std::string& path, std::string& text,
                              bool may_be_refused) {
  HttpReply reply = persist(subject, [&] {
    text.clear();
    return http_.get(fmt::format("/api/{}/{}/{}", kind_.plural, repository_, path), 0,
                     [&](int64_t offset, std::string_view bytes) {
                       if (offset > kMaxListingBytes) throw Error("{}: its list of files has no end.", repository_);
                       text += bytes;
                     });
  });
  if (!may_be_refused) check_granted(subject, reply);
  return reply;
}

void HubClient::refuse_answer() const {
  throw Error("{}: {} did not answer with a commit and its files. Check HF_ENDPOINT and the proxy.", repository_,
              http_.origin());
}

HubClient::Revision HubClient::describe_revision(const std::string& revision) {
  std::string text;
  get_text("revision " + revision, "revision/" + percent_encoded(revision), text, /*may_be_refused=*/false);
  try {
    const auto info = nlohmann::json::parse(text);
    Revision found{info.at("sha")};
    if (!is_commit(found.commit) || (is_commit(revision) && found.commit != revision)) refuse_answer();
    for (const auto& file : info.value("siblings", nlohmann::json::array())) {
      if (const std::string name = file.at("rfilename"); io::is_inner_path(name)) found.siblings[name];
    }
    return found;
  } catch (const nlohmann::json::exception&) {
    refuse_answer();
  }
}

std::string HubClient::commit_of(const std::string& revision) { return describe_revision(revision).commit; }

std::optional<HubListing> HubClient::list_tree(const std::string& commit) {
  HubListing listing;
  std::set<std::string> pages;
  int64_t bytes = 0;
  for (std::string query = "?recursive=true"; !query.empty();) {
    std::string text;
    const HttpReply reply = get_text("list of files", "tree/" + commit + query, text, /*may_be_refused=*/pages.empty());
    if (reply.status >= 400) return std::nullopt;
    bytes += std::ssize(text);
    if (bytes > kMaxListingBytes || !pages.insert(query).second)
      throw Error("{}: its list of files has no end.", repository_);
    try {
      const auto page = nlohmann::json::parse(text);
      if (!page.is_array()) refuse_answer();
      for (const auto& entry : page) {
        const std::string name = entry.at("path");
        if (entry.at("type") != "file" || !io::is_inner_path(name)) continue;
        listing[name] = entry.contains("size") ? std::optional(entry["size"].get<int64_t>()) : std::nullopt;
      }
    } catch (const nlohmann::json::exception&) {
      refuse_answer();
    }
    query = next_page_query(reply.header("link"));
  }
  return listing;
}

// Some mirrors have no tree. If it is the repository that is refused, the revision's refusal gives the reason.
HubListing HubClient::list(const std::string& commit) {
  if (std::optional<HubListing> tree = list_tree(commit)) return std::move(*tree);
  HubListing siblings = describe_revision(commit).siblings;
  if (siblings.empty()) refuse_answer();
  if (siblings.size() < kMostReliableSiblings) return siblings;
  throw Error("{}: has too many files for the short list, and {} does not give out its tree. Check HF_ENDPOINT.",
              repository_, http_.origin());
}

std::string HubClient::file_path(const std::string& commit, const std::string& name) const {
  std::string path = fmt::format("{}/{}/resolve/{}", kind_.prefix, repository_, commit);
  for (const fs::path& part : fs::path(name)) path += "/" + percent_encoded(part.string());
  return path;
}

HubFile HubClient::describe(const std::string& commit, const std::string& name) {
  const HttpReply reply = persist(name, [&] { return http_.head(file_path(commit, name), "x-linked-size"); });
  check_granted(name, reply);
  const auto linked_or = [&](const char* linked, const char* plain) {
    return reply.header(reply.headers.contains(linked) ? linked : plain);
  };
  std::string etag = linked_or("x-linked-etag", "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  const std::optional<int64_t> bytes = leading_count(linked_or("x-linked-size", "content-length"));
  if (!io::is_plain_name(etag) || !bytes) {
    throw Error("{}: {} gave no usable ETag and size for {}. Check HF_ENDPOINT and the proxy.", repository_,
                http_.origin(), name);
  }
  return {name, commit, etag, *bytes};
}

void HubClient::fetch(const HubCache& cache, const std::string& commit, const std::string& name) {
  const HubFile file = describe(commit, name);
  const auto is_whole = [&](const fs::path& path) {
    std::error_code absent;
    return static_cast<int64_t>(fs::file_size(path, absent)) == file.bytes;
  };
  if (is_whole(cache.snapshot(commit) / name)) return;
  if (file.bytes > kLargestHttpFile && !is_whole(cache.blob(file.etag))) {
    throw InputError(
        "{0}: {1} has {2}, and the hub serves no file over 50 GB by plain HTTP. Put it into the cache with "
        "huggingface_hub and hf_xet, and run again: hf download {0} {1} --repo-type {3} --revision {4}",
        repository_, name, format_bytes(file.bytes), kind_.example, commit);
  }
  const io::File lock = cache.lock_blob(file.etag);
  if (!is_whole(cache.blob(file.etag))) download(file, cache.blob(file.etag));
  cache.link(commit, name, file.etag);
}

// Where locks do not work, several processes may write the partial file at once. They do no harm, since each puts
// the same bytes at the same offsets, and none truncates it or leaves a hole.
void HubClient::download(const HubFile& file, const fs::path& path) {
  io::File partial(fs::path(path).concat(".incomplete"), io::File::Mode::kWrite);
  const int64_t found = partial.size();
  Progress progress(file.name, file.bytes, found);
  const std::string total = format_bytes(file.bytes);
  log_info("downloading {} ({}{})", file.name, total,
           found > 0 ? ", of which " + format_bytes(found) + " is here" : "");
  const HttpClient::Sink keep = [&](int64_t offset, std::string_view bytes) {
    const int64_t end = offset + std::ssize(bytes);
    if (end > file.bytes) {
      throw Error("{}: {} is longer than the {} that was announced. Check the proxy.", repository_, file.name, total);
    }
    partial.write(offset, bytes.data(), std::ssize(bytes));
    progress.update(end, fmt::format("{} of {}", format_bytes(end), total));
  };
  const auto get_the_rest = [&] {
    if (partial.size() >= file.bytes) return HttpReply{.status = 200};
    HttpReply reply = http_.get(file_path(file.commit, file.name), partial.size(), keep);
    if (reply.status < 400 && partial.size() < file.bytes) throw NetworkError("the reply ended early");
    return reply;
  };
  check_granted(file.name, persist(file.name, get_the_rest, [&] { return partial.size(); }));

  if (partial.size() != file.bytes || !has_right_hash(partial, file.etag)) {
    io::remove_path(partial.path());
    if (found > 0) return download(file, path);  // The fault may lie in what an earlier run left.
    throw Error("{}: {} arrived damaged: its hash is not {}. Run again.", repository_, file.name, file.etag);
  }
  partial.sync();
  std::error_code failure;
  fs::rename(partial.path(), path, failure);
  if (failure && !fs::exists(path)) throw Error("{}: cannot be written ({}).", path.string(), failure.message());
}

}  // namespace preftune::hub
