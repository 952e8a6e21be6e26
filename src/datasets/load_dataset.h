// Tokenises a job's rows on all ranks and threads, or finds them in the cache, and says what they are.
#pragma once

#include "data/stored_rows.h"
#include "load/model_source.h"

namespace preftune::datasets {

enum class BadRows : uint8_t {
  kAsSet,    // The first is refused, unless skip_bad_rows is set.
  kListAll,  // Each is named and left out. To refuse them is up to the caller.
};

// Collective.
data::StoredRows load_dataset(const parallel::World& world, const load::ModelSource& model,
                              const data::DatasetSettings& settings, data::Part part,
                              BadRows bad_rows = BadRows::kAsSet);

// Collective. Gives each unpaired row its prompt with the answer of the row before it, cyclically, within chunks of so
// many rows. Only rows that are trained `in_file_order` have TRL's batches, down to a last one that is its own partner.
void add_mismatched_rows(const parallel::World& world, data::StoredRows& rows, const data::DatasetSettings& settings,
                         int64_t chunk, bool in_file_order = false);

}  // namespace preftune::datasets
