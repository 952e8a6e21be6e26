// The hub's protocol, for one repository. Requests that may succeed later are tried again, and the names that the
// server sends are checked before they can become paths.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "hub/cache.h"
#include "hub/http.h"

namespace preftune::hub {

struct HubFile {
  std::string name;
  std::string commit;
  std::string etag;  // The SHA-256 of a large file, or git's id of a small one.
  int64_t bytes = 0;
};

class HubClient {
 public:
  // Reads HF_ENDPOINT, the token and HF_HUB_DOWNLOAD_TIMEOUT from the environment.
  HubClient(std::string repository, const HubKind& kind);

  std::string commit_of(const std::string& revision);  // For which it stands now.
  HubListing list(const std::string& commit);

  // Why the latest request failed, in a few words: "HTTP status 503". Empty if it did not.
  const std::string& last_fault() const { return last_fault_; }

  // Puts a file into the commit's snapshot. The size is checked even of one that is there, so that fetching again
  // repairs one that was cut short.
  void fetch(const HubCache& cache, const std::string& commit, const std::string& name);

 private:
  struct Revision {
    std::string commit;
    HubListing siblings;  // Its files, of which a long list is cut short.
  };

  // Puts the body into `text`. A refusal is returned only if `may_be_refused`.
  HttpReply get_text(const std::string& subject, const std::string& path, std::string& text, bool may_be_refused);
  Revision describe_revision(const std::string& revision);
  std::optional<HubListing> list_tree(const std::string& commit);  // Unset if the server has no such endpoint.
  [[noreturn]] void refuse_answer() const;

  HubFile describe(const std::string& commit, const std::string& name);

  // Goes on from what an earlier attempt left beside `path`. The file appears only when its size and hash are right.
  void download(const HubFile& file, const std::filesystem::path& path);

  // Returns a success, or a refusal that trying again would not change. `progress` counts the bytes that are safely
  // kept. An attempt that raises it does not count as a failure.
  HttpReply persist(const std::string& subject, const std::function<HttpReply()>& attempt,
                    const std::function<int64_t()>& progress = nullptr);
  void check_granted(const std::string& subject, const HttpReply& reply) const;
  std::string file_path(const std::string& commit, const std::string& name) const;

  std::string repository_;
  HubKind kind_;
  std::string token_;
  HttpClient http_;
  bool reached_ = false;
  std::string last_fault_;
};

}  // namespace preftune::hub
