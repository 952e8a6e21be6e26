// Gives every rank the same store: from the cache, or else as the first rank writes it.
#pragma once

#include <functional>

#include "data/store/store_writer.h"
#include "parallel/world.h"

namespace preftune::datasets {

// Collective. The writer is null except on the first rank, which returns why it could not write, or nothing.
using FillStore = std::function<std::string(data::StoreWriter*)>;

// Collective. Where the cache cannot be written, or a node does not see it, a temporary file serves.
std::unique_ptr<data::RowStore> shared_store(const parallel::World& world, const std::string& cache_folder,
                                             const std::string& key, const FillStore& fill);

// Runs `write`, and returns its failure to write, or nothing. An InputError passes through.
std::string failure_to_write(const std::function<void()>& write);

}  // namespace preftune::datasets
