// HTTP requests to one site and to wherever it redirects, through the proxies and certificate authorities that the
// environment names. The site's token goes to its own scheme, host and port only.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"

namespace preftune::hub {

// No whole reply came.
class NetworkError : public Error {
 public:
  using Error::Error;
};

struct HttpReply {
  long status = 0;
  std::map<std::string, std::string> headers;  // By lower-case name. Earlier redirects' X- headers are kept.

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

class HttpClient {
 public:
  // Receives the body of a successful reply, with each part's offset in the whole resource.
  using Sink = std::function<void(int64_t offset, std::string_view bytes)>;

  // A transfer that is silent for `patience_seconds` is broken off.
  HttpClient(std::string site, std::string token, long patience_seconds);

  const std::string& origin() const { return origin_; }  // "scheme://host:port"

  // `path` follows the site's URL. Redirects are followed, until one has the header `enough`.
  HttpReply head(const std::string& path, const std::string& enough);

  // Asks for the bytes from `offset` on. A server may send them all instead.
  HttpReply get(const std::string& path, int64_t offset, const Sink& sink);

 private:
  struct Transfer;

  HttpReply follow(const std::string& path, Transfer& transfer, const std::string& enough);
  std::string send(const std::string& url, Transfer& transfer);  // Returns the URL to which the reply redirects.

  std::string site_;
  std::string origin_;
  std::string token_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace preftune::hub
