// Gathers what is wrong with a command's settings, so that one message can name it all.
#pragma once

#include <fmt/ranges.h>

#include <algorithm>
#include <string>
#include <vector>

#include "base/error.h"

namespace preftune::cli {

class Faults {
 public:
  // Keeps the InputError that `work` throws, unless it has been seen already. Does nothing once there are very many.
  template <class Work>
  void attempt(const Work& work) {
    if (is_full()) return;
    try {
      work();
    } catch (const InputError& fault) {
      const std::string message = fault.what();
      const auto holds_it = [&](const std::string& earlier) { return earlier.find(message) != std::string::npos; };
      if (std::ranges::none_of(messages_, holds_it)) messages_.push_back(message);
    }
  }

  bool empty() const { return messages_.empty(); }

  // Throws one InputError with a line for each, if there are any.
  void raise() const {
    if (empty()) return;
    throw InputError("{}{}", fmt::join(messages_, "\n  "), is_full() ? "\n  The rest was not checked." : "");
  }

 private:
  static constexpr size_t kMost = 50;

  bool is_full() const { return messages_.size() >= kMost; }

  std::vector<std::string> messages_;
};

}  // namespace preftune::cli
