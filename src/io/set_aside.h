// Moves what is in a run's way, and never removes it.
#pragma once

#include <filesystem>
#include <string_view>

namespace preftune::io {

inline constexpr std::string_view kEarlierPrefix = "earlier-";

// "earlier-NAME" beside `path`, or "earlier-2-NAME" and so on if that is taken.
std::filesystem::path unused_earlier_name(const std::filesystem::path& path);
// Renames `path` to that, and says so.
void set_aside(const std::filesystem::path& path);
// Copies the file to that name, before it is cut back or rewritten, and says so.
void copy_aside(const std::filesystem::path& file);
// A durable rename that makes the new parent folder, and does not follow a link.
void move_path(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace preftune::io
