// Checks that all ranks have the same of something. Ranks that differ would hang, or train on a mixture.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "parallel/world.h"

namespace preftune::parallel {

// Values by their names, as a message shows them.
using Facts = std::map<std::string, std::string>;

// Collective. Unless every rank gives the first rank's facts, all throw an input error that names the ranks and what
// differs. `subject` follows "the same": "recipe".
void require_same(const World& world, const Facts& mine, std::string_view subject, std::string_view remedy);

}  // namespace preftune::parallel
