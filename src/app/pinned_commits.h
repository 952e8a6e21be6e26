// Ties a run to the commits at which it finds its model and its data set on the hub.
#pragma once

#include "cli/options.h"
#include "parallel/world.h"

namespace preftune::app {

// Collective. The options with a commit as model_revision and as dataset_revision, where those are on the hub, so that
// recipe.yaml and an adapter's configuration record it. A run that resumes takes all commits from its checkpoint.
cli::Options with_pinned_commits(const parallel::World& world, cli::Options options);

}  // namespace preftune::app
