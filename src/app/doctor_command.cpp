#include "app/commands.h"
#include "app/read_settings.h"
#include "doctor/doctor.h"

namespace preftune {

void run_doctor(const World& world, const Options& options) { examine(world, runtime_settings(options)); }

}  // namespace preftune
