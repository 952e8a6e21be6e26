// Finds the bridge, which is the Python program that serves users' functions over the protocols of users' programs.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace preftune::rl {

// The shell line that starts one of its services, such as "rewards". `python` is the option of that name. Throws
// InputError if the bridge is not installed.
std::string bridge_command(const std::string& python, std::string_view service, std::span<const std::string> arguments);

}  // namespace preftune::rl
