// A reward program's answer to one sample: a number, null, or an object of those by name.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace preftune::rl {

struct RewardAnswer {
  // Nothing if the line is none of the three, or has a reward that is not finite in fp32.
  static std::optional<RewardAnswer> parse(std::string_view line);

  // In the order of the answer. NaN stands for null, and a reward on its own has an empty name.
  std::vector<std::pair<std::string, double>> rewards;

  // What the Python bridge adds, under the key "preftune".
  std::map<std::string, double> metrics;
  std::string columns;  // A JSON object, or empty.
};

}  // namespace preftune::rl
