// Checks that all ranks see the same files, as they may not on disks of their own or through a stale cache.
#pragma once

#include <filesystem>

#include "parallel/world.h"

namespace preftune::runtime {

// Collective. `path` is a file, or the folder of a model, an adapter or a tokenizer. Small files are compared whole,
// and weights by their size and their two ends. It passes if no rank has anything there, as with a name on the hub.
void require_same_files(const parallel::World& world, const std::filesystem::path& path);

}  // namespace preftune::runtime
