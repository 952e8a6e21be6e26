#include "app/commands.h"
#include "app/read_settings.h"
#include "doctor/doctor.h"

namespace preftune::app {

void run_doctor(const parallel::World& world, const cli::Options& options) {
  doctor::examine(world, runtime_settings(options));
}

}  // namespace preftune::app
