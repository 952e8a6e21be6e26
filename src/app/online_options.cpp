#include <array>

#include "app/read_settings.h"
#include "base/error.h"

namespace preftune {
namespace {

using enum ValueKind;

// clang-format off
constexpr std::array<Option, 0> kOnline{};
// clang-format on

}  // namespace

std::span<const Option> online_options() { return kOnline; }

}  // namespace preftune
