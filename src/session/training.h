// A training job from start to end: opens the run, starts the session, loads and restores the learner, and hands all of
// it to a Trainer.
#pragma once

#include <functional>
#include <string>

#include "session/session.h"
#include "train/run.h"

namespace preftune::session {

struct RecipeTexts {
  std::string whole;  // For recipe.yaml.
  std::string for_card;
};

// Collective. `recipe_of` gives the text of recipe.yaml, once the session has started.
void run_training(Session& session, const job::TrainSettings& settings,
                  const std::function<RecipeTexts(const train::Run&)>& recipe_of);

}  // namespace preftune::session
