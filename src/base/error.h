// The errors that end a command. A message says what went wrong, where, and what to do.
#pragma once

#include <fmt/format.h>

#include <source_location>
#include <stdexcept>
#include <utility>

namespace preftune::inline base {

// The run failed: exit status 1.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// Something that the user gave us is wrong: exit status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

inline int exit_status_of(const std::exception& failure) {
  return dynamic_cast<const InputError*>(&failure) != nullptr ? 2 : 1;
}

// Checks an invariant of our own code, in every build type.
inline void require(bool holds, const char* invariant, std::source_location at = std::source_location::current()) {
  if (!holds) throw Error("internal error at {}:{}: expected that {}", at.file_name(), at.line(), invariant);
}

}  // namespace preftune::inline base
