// All that a training job checks and decides before it plans and loads anything. It writes only a lock.
#pragma once

#include "session/session.h"
#include "train/run.h"

namespace preftune::session {

// Collective. Also opens the session's other models. `settings` must outlive the result.
train::Run open_run(Session& session, const job::TrainSettings& settings);

}  // namespace preftune::session
