// A device's group whose collectives are counted and timed.
#pragma once

#include <memory>
#include <string>

#include "backend/group.h"
#include "backend/meter.h"
#include "parallel/communicator.h"

namespace preftune::parallel {

// With `is_queued` it is the device that waits, in finish_all(). Otherwise it is the host, in any call.
std::unique_ptr<Group> timed_group(std::unique_ptr<Group> group, std::string name, const Communicator& members,
                                   Meter& meter, bool is_queued);

}  // namespace preftune::parallel
