#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <exception>

#include "base/ascii.h"
#include "base/environment.h"

namespace preftune::hub {
namespace {

constexpr long kConnectSeconds = 15;
constexpr int kMaxRedirects = 10;

void check(CURLcode status) {
  if (status != CURLE_OK) throw Error("libcurl failed ({}).", curl_easy_strerror(status));
}

template <class Value>
void set(CURL* curl, CURLoption option, Value value) {
  check(curl_easy_setopt(curl, option, value));
}

CURL* new_curl() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  check(started);
  CURL* curl = curl_easy_init();
  if (curl == nullptr) check(CURLE_FAILED_INIT);
  return curl;
}

// Empty if `url` is not one of HTTP or HTTPS.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  if (!parsed || curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  const auto part = [&](CURLUPart which) -> std::string {
    char* text = nullptr;
    if (curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) return "";
    return std::unique_ptr<char, decltype(&curl_free)>(text, curl_free).get();
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return "";
  return fmt::format("{}://{}:{}", scheme, part(CURLUPART_HOST), part(CURLUPART_PORT));
}

}  // namespace

struct HttpClient::Transfer {
  const Sink* sink = nullptr;  // None for HEAD.
  int64_t wanted_offset = 0;
  CURL* curl = nullptr;
  HttpReply reply;
  int64_t received = 0;
  std::exception_ptr failure;

  void take_header(std::string_view line) {
    check(curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status));
    const size_t colon = line.find(':');
    if (colon == line.npos) return;
    reply.headers[lower_case(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
  }

  void take_body(std::string_view bytes) {
    if (reply.status != 200 && reply.status != 206) return;
    const int64_t start = reply.status == 206 ? wanted_offset : 0;
    if (reply.status == 206 && !reply.header("content-range").starts_with(fmt::format("bytes {}-", start))) {
      throw NetworkError("the server sent a range that was not asked for");
    }
    (*sink)(start + received, bytes);
    received += std::ssize(bytes);
  }

  // An exception must not pass through libcurl's frames.
  template <void (Transfer::*take)(std::string_view)>
  static size_t callback(char* bytes, size_t /*one*/, size_t count, void* self) {
    auto* transfer = static_cast<Transfer*>(self);
    try {
      (transfer->*take)({bytes, count});
      return count;
    } catch (...) {
      transfer->failure = std::current_exception();
      return 0;
    }
  }
};

HttpClient::HttpClient(std::string site, std::string token, long patience_seconds)
    : site_(std::move(site)),
      origin_(origin_of(site_)),
      token_(std::move(token)),
      curl_(new_curl(), curl_easy_cleanup) {
  if (origin_.empty()) throw InputError("\"{}\" is not a URL. Give one that starts with https:// or http://.", site_);
  while (site_.ends_with('/')) site_.pop_back();
  token_ = std::string(trimmed(token_));
  CURL* curl = curl_.get();
  set(curl, CURLOPT_USERAGENT, "preftune");
  set(curl, CURLOPT_NOSIGNAL, 1L);
  set(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  set(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(curl, CURLOPT_LOW_SPEED_TIME, patience_seconds);
  set(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set(curl, CURLOPT_HEADERFUNCTION, &Transfer::callback<&Transfer::take_header>);
  set(curl, CURLOPT_WRITEFUNCTION, &Transfer::callback<&Transfer::take_body>);
  if (const auto bundle = first_variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"})) {
    set(curl, CURLOPT_CAINFO, bundle->c_str());
    set(curl, CURLOPT_PROXY_CAINFO, bundle->c_str());
  }
  if (const auto folder = first_variable({"SSL_CERT_DIR"})) set(curl, CURLOPT_CAPATH, folder->c_str());
}

HttpReply HttpClient::head(const std::string& path, const std::string& enough) {
  Transfer transfer;
  return follow(path, transfer, enough);
}

HttpReply HttpClient::get(const std::string& path, int64_t offset, const Sink& sink) {
  Transfer transfer{&sink, offset};
  return follow(path, transfer, "");
}

HttpReply HttpClient::follow(const std::string& path, Transfer& transfer, const std::string& enough) {
  std::string url = site_ + path;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    std::erase_if(transfer.reply.headers, [](const auto& header) { return !header.first.starts_with("x-"); });
    url = send(url, transfer);
    if (url.empty() || (!enough.empty() && transfer.reply.headers.contains(enough))) return transfer.reply;
  }
  throw Error("{}{}: redirects more than {} times.", origin_, path, kMaxRedirects);
}

std::string HttpClient::send(const std::string& url, Transfer& transfer) {
  const std::string origin = origin_of(url);
  if (origin.empty()) throw Error("{}: redirects to something that is not HTTP or HTTPS.", origin_);
  CURL* curl = transfer.curl = curl_.get();
  set(curl, CURLOPT_URL, url.c_str());
  set(curl, transfer.sink == nullptr ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
  set(curl, CURLOPT_RANGE, transfer.wanted_offset > 0 ? fmt::format("{}-", transfer.wanted_offset).c_str() : nullptr);
  set(curl, CURLOPT_HEADERDATA, &transfer);
  set(curl, CURLOPT_WRITEDATA, &transfer);
  // libcurl reads all the proxy variables itself, but for HTTP_PROXY in capitals.
  const auto proxy = origin.starts_with("http:") ? first_variable({"http_proxy", "HTTP_PROXY"}) : std::nullopt;
  set(curl, CURLOPT_PROXY, proxy ? proxy->c_str() : nullptr);

  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  const bool authorise = origin == origin_ && !token_.empty();
  if (!headers || (authorise && !curl_slist_append(headers.get(), ("Authorization: Bearer " + token_).c_str()))) {
    check(CURLE_OUT_OF_MEMORY);
  }
  std::array<char, CURL_ERROR_SIZE> reason{};
  set(curl, CURLOPT_HTTPHEADER, headers.get());
  set(curl, CURLOPT_ERRORBUFFER, reason.data());
  const CURLcode status = curl_easy_perform(curl);
  set(curl, CURLOPT_ERRORBUFFER, static_cast<char*>(nullptr));

  if (transfer.failure) std::rethrow_exception(transfer.failure);
  const char* words = reason[0] != '\0' ? reason.data() : curl_easy_strerror(status);
  if (status == CURLE_PEER_FAILED_VERIFICATION || status == CURLE_SSL_CACERT_BADFILE) {
    throw Error("{}: cannot be trusted ({}). Set REQUESTS_CA_BUNDLE to your site's certificates.", origin, words);
  }
  if (status != CURLE_OK) throw NetworkError("{}", words);
  char* next = nullptr;
  check(curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &next));
  return next == nullptr ? "" : next;
}

}  // namespace preftune::hub
