// Gives every rank the whole of a data set, each having tokenised a part.
#pragma once

#include "data/dataset.h"
#include "parallel/world.h"
#include "train/model_source.h"

namespace preftune {

// Collective. Tells the user how many rows and tokens there are, and what was cut, dropped or skipped.
Dataset load_dataset(const World& world, const ModelSource& model, const DatasetSettings& settings, Part part);

}  // namespace preftune
