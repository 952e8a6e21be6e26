// The first rank reads the records, a round at a time, and all ranks and their threads make rows of them.
#pragma once

#include "data/row_encoder.h"
#include "data/store/store_writer.h"
#include "data/store/token_cache.h"
#include "parallel/world.h"

namespace preftune::datasets {

// A FillStore. Like the writer, `files` is null except on the first rank.
std::string tokenise(const parallel::World& world, const data::RowEncoder& encoder,
                     const data::DatasetSettings& settings, data::Part part, data::KeyedFiles* files,
                     data::StoreWriter* writer);

}  // namespace preftune::datasets
