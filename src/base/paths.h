// Questions about a path that never throw. Where the system cannot tell, as with a loop of links, each answer is no.
#pragma once

#include <filesystem>

namespace preftune::inline base {

inline bool is_here(const std::filesystem::path& path) {
  std::error_code unknown;
  return std::filesystem::exists(path, unknown);
}

inline bool is_folder(const std::filesystem::path& path) {
  std::error_code unknown;
  return std::filesystem::is_directory(path, unknown);
}

inline bool is_plain_file(const std::filesystem::path& path) {
  std::error_code unknown;
  return std::filesystem::is_regular_file(path, unknown);
}

// True of a link to nothing too, which is then reported and not passed over.
inline bool is_in_its_folder(const std::filesystem::path& path) {
  std::error_code unknown;
  return std::filesystem::exists(std::filesystem::symlink_status(path, unknown));
}

// For an optional file: one that is neither here nor missing is read, which gives the reason.
inline bool is_missing(const std::filesystem::path& path) {
  std::error_code unknown;
  return std::filesystem::status(path, unknown).type() == std::filesystem::file_type::not_found;
}

}  // namespace preftune::inline base
