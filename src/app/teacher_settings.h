// Reads the options that name distillation's teacher.
#pragma once

#include <optional>

#include "cli/options.h"
#include "job/settings.h"

namespace preftune::app {

// Nothing for the other objectives.
std::optional<job::TeacherSettings> teacher_settings(const cli::Options& options);

}  // namespace preftune::app
