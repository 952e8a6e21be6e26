// Whole small files, read with a clear error and written so that a crash leaves the old file or the new one.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace preftune::inline base {

// Throws InputError, with the path and the system's reason.
std::string read_file(const std::filesystem::path& path);

// Writes under a temporary name, then publishes the file.
void write_file(const std::filesystem::path& path, std::string_view text);

// Waits until a file, or a folder's list of names, is on the disk.
void sync_to_disk(const std::filesystem::path& path);

// Gives a finished file or folder its final name, durably.
void publish(const std::filesystem::path& finished, const std::filesystem::path& name);

// The system's words for the current `errno`.
std::string last_system_error();

}  // namespace preftune::inline base
