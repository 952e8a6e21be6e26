// Finds the members of a zip archive that is not compressed, so that they can be read in place.
#pragma once

#include <map>
#include <string>

#include "base/range.h"
#include "io/file.h"

namespace preftune::hf {

bool is_zip_archive(const io::File& file);

// From each member's name to its bytes in the file. Throws InputError.
std::map<std::string, Range> list_zip_members(const io::File& file);

}  // namespace preftune::hf
