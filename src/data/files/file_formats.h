// Which format a data file has, and so which reader it gets.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "data/files/record_reader.h"

namespace preftune::data {

enum class FileFormat : uint8_t { kJsonLines, kParquet, kArrow, kJson, kTable, kUnknown };

// "train.jsonl.gz" gives "train.jsonl".
std::filesystem::path without_compression_ending(const std::filesystem::path& path);
FileFormat format_by_name(const std::filesystem::path& path);

// Goes by the content. The name decides only what the content leaves open. Throws InputError.
std::unique_ptr<RecordReader> open_records(const std::filesystem::path& path);

}  // namespace preftune::data
