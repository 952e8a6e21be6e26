// Makes any text safe as one component of a path, in a URL or inside an HDF5 file.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

namespace preftune::inline base {

inline std::string percent_encoded(std::string_view text) {
  constexpr std::string_view kKept = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~";
  std::string encoded;
  for (const char letter : text) {
    const bool kept = kKept.find(letter) != kKept.npos;
    encoded += kept ? std::string(1, letter) : fmt::format("%{:02X}", static_cast<unsigned char>(letter));
  }
  return encoded;
}

}  // namespace preftune::inline base
