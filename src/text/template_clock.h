// The time that chat templates see. Some write today's date into every conversation, so a run pins it: its rows must
// be the same on all ranks, and when it is resumed another day.
#pragma once

#include <ctime>

namespace preftune::text {

void pin_template_time(std::time_t time);

// The present, unless it is pinned.
std::time_t template_time();

}  // namespace preftune::text
