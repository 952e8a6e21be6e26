// Lists of data sets. An entry may have our keys, TRL's, the handbook's or axolotl's, and comes out with ours alone.
#pragma once

#include "cli/dialects/draft.h"

namespace preftune::cli {

void set_training_sources(Draft& draft, const Entry& entry);
void set_held_out_sources(Draft& draft, const Entry& entry);

}  // namespace preftune::cli
