// Tests and times a group's collectives.
#pragma once

#include <string>

#include "parallel/mesh.h"

namespace preftune::doctor {

// Collective. A table by size, of the slowest member's times. Throws Error on a member that gets a wrong result.
std::string time_collectives(const parallel::Axis& group, Device& device);

}  // namespace preftune::doctor
