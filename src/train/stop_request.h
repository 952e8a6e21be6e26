// SIGUSR1 asks a job to stop at the next point from which it can go on.
#pragma once

#include "parallel/world.h"

namespace preftune {

// From here on, the signal no longer ends the process.
void listen_for_stop_requests();

// Collective: whether any rank has had the signal.
bool stop_requested(const World& world);

}  // namespace preftune
