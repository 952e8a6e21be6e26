#include "io/digest.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <memory>
#include <vector>

#include "base/error.h"

namespace preftune::io {
namespace {

// Each is looked up once. OpenSSL would otherwise search its shared tables at every use, on whichever thread.
const EVP_MD* sha256_kind() {
  static const EVP_MD* const kind = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  return kind;
}

const EVP_MD* sha1_kind() {
  static const EVP_MD* const kind = EVP_MD_fetch(nullptr, "SHA1", nullptr);
  return kind;
}

class Digest {
 public:
  explicit Digest(const EVP_MD* kind) { check(context_ && EVP_DigestInit_ex(context_.get(), kind, nullptr) == 1); }

  Digest& add(std::string_view bytes) {
    check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
    return *this;
  }

  Digest& add(const File& file, const std::function<void()>& after_block = [] {}) {
    file.scan([&](std::string_view block) {
      add(block);
      after_block();
    });
    return *this;
  }

  std::string finish() {
    std::vector<unsigned char> bytes(EVP_MD_CTX_size(context_.get()));
    check(EVP_DigestFinal_ex(context_.get(), bytes.data(), nullptr) == 1);
    return fmt::format("{:02x}", fmt::join(bytes, ""));
  }

 private:
  static void check(bool worked) {
    if (!worked)
      throw Error("OpenSSL cannot compute a checksum. Check that its configuration allows SHA-1 and SHA-256.");
  }

  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

std::string sha256(std::string_view bytes) { return Digest(sha256_kind()).add(bytes).finish(); }

std::string sha256(const File& file, const std::function<void()>& after_block) {
  return Digest(sha256_kind()).add(file, after_block).finish();
}

std::string git_blob_id(const File& file) {
  return Digest(sha1_kind()).add(fmt::format("blob {}", file.size()) + '\0').add(file).finish();
}

}  // namespace preftune::io
