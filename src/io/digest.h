// Checksums, in the lower-case hexadecimal that sha256sum and git print.
#pragma once

#include <string>
#include <string_view>

#include "io/file.h"

namespace preftune::io {

std::string sha256(std::string_view bytes);
std::string sha256(const File& file, const std::function<void()>& after_block = [] {});
std::string git_blob_id(const File& file);  // The SHA-1 by which git names the file's contents.

}  // namespace preftune::io
