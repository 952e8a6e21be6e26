// Reads the files of a model or a checkpoint, which anyone may have written, within limits of size and depth.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::text {

// Copying, comparing and printing a document all recurse.
inline constexpr int kMaxModelJsonDepth = 64;

// As read_file, but a larger file is refused before it is read.
std::string read_file_of_at_most(const std::filesystem::path& path, int64_t bytes);

// The rest throw InputError with a clause, to which the caller adds the file and the remedy.

void check_json_depth(std::string_view text);
nlohmann::json parse_model_json(std::string_view text);

// The library's own conversions take 2.5 for 2 and 2^64 - 1 for -1, and are undefined for 1e30.
int64_t exact_integer(const nlohmann::json& value);
std::vector<int64_t> exact_integers(const nlohmann::json& list);

}  // namespace preftune::text
