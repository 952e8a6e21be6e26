#include "output/step_totals.h"

#include <limits>
#include <nlohmann/json.hpp>

namespace preftune::output {

void StepTotals::add(const StepTotals& step) {
  for (const auto& [name, value] : sums) {
    if (!step.sums.contains(name)) absences[name] += static_cast<double>(step.steps);
  }
  for (const auto& [name, value] : step.sums) {
    if (steps > 0 && !sums.contains(name)) absences[name] = static_cast<double>(steps);
    sums[name] += value;
  }
  steps += step.steps;
  rows += step.rows;
  tokens += step.tokens;
  flops += step.flops;
  seconds += step.seconds;
  wait_seconds += step.wait_seconds;
  bytes_sent += step.bytes_sent;
}

objectives::Metrics StepTotals::summary(double peak_flops) const {
  objectives::Metrics metrics{{"step_seconds", seconds / static_cast<double>(steps)},
                              {"samples_per_second", static_cast<double>(rows) / seconds},
                              {"tokens_per_second", static_cast<double>(tokens) / seconds},
                              {"mfu", flops / seconds / peak_flops},
                              {"collective_wait_seconds", wait_seconds / static_cast<double>(steps)},
                              {"sent_bytes_per_second", bytes_sent / seconds}};
  for (const auto& [name, sum] : sums) {
    metrics.emplace(name, sum / (static_cast<double>(steps) - (absences.contains(name) ? absences.at(name) : 0)));
  }
  return metrics;
}

std::string StepTotals::serialize() const {
  return nlohmann::ordered_json{{"sums", sums},
                                {"absences", absences},
                                {"steps", steps},
                                {"rows", rows},
                                {"tokens", tokens},
                                {"flops", flops},
                                {"seconds", seconds},
                                {"wait_seconds", wait_seconds},
                                {"bytes_sent", bytes_sent}}
      .dump();
}

StepTotals StepTotals::parse(const std::string& text) {
  const auto stored = nlohmann::ordered_json::parse(text);
  StepTotals totals{{},
                    stored.value("absences", objectives::Metrics{}),
                    stored.at("steps"),
                    stored.at("rows"),
                    stored.at("tokens"),
                    stored.at("flops"),
                    stored.at("seconds"),
                    stored.value("wait_seconds", 0.0),
                    stored.value("bytes_sent", 0.0)};
  for (const auto& sum : stored.at("sums").items()) {
    totals.sums[sum.key()] =
        sum.value().is_null() ? std::numeric_limits<double>::quiet_NaN() : sum.value().get<double>();
  }
  return totals;
}

}  // namespace preftune::output
