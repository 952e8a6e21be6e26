// A folder that lives as long as a test.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/temporary_folder.h"

namespace preftune {

class ScratchFolder : public TemporaryFolder {
 public:
  std::filesystem::path write(const std::string& name, std::string_view text) const {
    write_file(path() / name, text);
    return path() / name;
  }
};

}  // namespace preftune
