#include "version/version.h"

#define PCRE2_CODE_UNIT_WIDTH 8

#include <H5public.h>
#include <curl/curl.h>
#include <openssl/crypto.h>
#include <pcre2.h>
#include <utf8proc.h>
#include <zlib.h>
#include <zstd.h>

#include <array>

#include "base/error.h"
#include "version/build_facts.h"

namespace preftune::version {
namespace {

std::string hdf5_version() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  require(H5get_libversion(&major, &minor, &release) >= 0, "HDF5 tells its version");
  return fmt::format("{}.{}.{}", major, minor, release);
}

std::string pcre2_version() {
  std::array<char, 64> text{};  // PCRE2 asks for 24.
  require(pcre2_config(PCRE2_CONFIG_VERSION, text.data()) > 0, "PCRE2 tells its version");
  const std::string with_date = text.data();
  return with_date.substr(0, with_date.find(' '));
}

}  // namespace

std::string version_report(std::string_view more_libraries) {
  return fmt::format("preftune {}\ncommit: {}\ncompiler: {}\nCUDA architectures: {}\nbuilt with: {}\n", kBuild.version,
                     kBuild.commit, kBuild.compiler, kBuild.cuda_architectures, kBuild.libraries) +
         fmt::format("{}HDF5: {}\nlibcurl: {}\nOpenSSL: {}\nPCRE2: {}\nutf8proc: {}\nzlib: {}\nzstd: {}\n",
                     more_libraries, hdf5_version(), curl_version_info(CURLVERSION_NOW)->version,
                     OpenSSL_version(OPENSSL_VERSION_STRING), pcre2_version(), utf8proc_version(), zlibVersion(),
                     ZSTD_versionString());
}

}  // namespace preftune::version
