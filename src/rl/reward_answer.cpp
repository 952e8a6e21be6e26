#include "rl/reward_answer.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/number_text.h"

namespace preftune::rl {
namespace {

using Json = nlohmann::ordered_json;

constexpr double kNoReward = std::numeric_limits<double>::quiet_NaN();

// Rewards go on in fp32, so they must be finite there.
bool fits_fp32(double value) { return std::abs(value) <= std::numeric_limits<float>::max(); }

std::optional<RewardAnswer> parse_object(std::string_view line) {
  RewardAnswer answer;
  try {
    const Json object = Json::parse(line);
    for (const auto& item : object.items()) {
      const Json& value = item.value();
      if (item.key() == "preftune" && value.is_object()) {
        answer.metrics = value.value("metrics", answer.metrics);
        if (value.contains("columns")) answer.columns = value.at("columns").dump();
      } else if (!item.key().empty() && (value.is_null() || (value.is_number() && fits_fp32(value.get<double>())))) {
        answer.rewards.emplace_back(item.key(), value.is_null() ? kNoReward : value.get<double>());
      } else {
        return std::nullopt;
      }
    }
  } catch (const Json::exception&) {
    return std::nullopt;
  }
  return answer;
}

}  // namespace

std::optional<RewardAnswer> RewardAnswer::parse(std::string_view line) {
  if (line.starts_with('{')) return parse_object(line);
  if (line.starts_with('+') && !line.starts_with("+-")) line.remove_prefix(1);
  const std::optional<double> value = exact_number<double>(line);
  if (line != "null" && !(value && fits_fp32(*value))) return std::nullopt;
  RewardAnswer answer;
  answer.rewards.emplace_back("", value.value_or(kNoReward));
  return answer;
}

}  // namespace preftune::rl
