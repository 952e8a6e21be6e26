#include "text/template_clock.h"

#include <optional>

namespace preftune::text {
namespace {

std::optional<std::time_t> pinned;

}  // namespace

void pin_template_time(std::time_t time) { pinned = time; }

std::time_t template_time() { return pinned.value_or(std::time(nullptr)); }

}  // namespace preftune::text
