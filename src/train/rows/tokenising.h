// The first rank reads the records, a round at a time, and all ranks and their threads make rows of them.
#pragma once

#include "data/row_encoder.h"
#include "data/store/store_writer.h"
#include "data/store/token_cache.h"
#include "parallel/world.h"

namespace preftune {

// A FillStore. Like the writer, `files` is null except on the first rank.
std::string tokenise(const World& world, const RowEncoder& encoder, const DatasetSettings& settings, Part part,
                     KeyedFiles* files, StoreWriter* writer);

}  // namespace preftune
