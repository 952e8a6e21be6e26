// Parquet and Arrow files. Arrow's libraries take long to load, so all that needs them is in a module, which is loaded
// when the first such file is met.
#pragma once

#include <filesystem>
#include <memory>

#include "data/files/record_reader.h"

namespace preftune::data {

enum class ArrowFormat : uint8_t { kParquet, kFile, kStream };

// lib/preftune/arrow.so beside the program's folder. It is not built where Arrow was not found.
std::filesystem::path arrow_module();

// Throws InputError, also if there is no module.
std::unique_ptr<RecordReader> read_with_arrow(const std::filesystem::path& path, ArrowFormat format);

}  // namespace preftune::data

// The module's one entry. The caller owns the reader. Both throw std::exception, which does not name the file.
extern "C" preftune::data::RecordReader* preftune_open_arrow(const char* path, preftune::data::ArrowFormat format);
