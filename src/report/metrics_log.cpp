#include "report/metrics_log.h"

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <regex>

#include "base/error.h"
#include "base/files.h"

namespace preftune::report {
namespace {

using Json = nlohmann::ordered_json;

// The last digits of a sum of shares are noise, and would let an accuracy exceed 1.
double rounded(double value) { return std::strtod(fmt::format("{:.13g}", value).c_str(), nullptr); }

}  // namespace

std::string metrics_json(const objectives::Metrics& metrics) {
  Json line = Json::object();
  for (const char* first : {"step", "loss", "grad_norm", "learning_rate", "eval_loss"}) {
    if (metrics.contains(first)) line[first] = nullptr;
  }
  for (const auto& [name, value] : metrics) {
    const bool is_count = name == "step" || name == "num_tokens" || name.ends_with("_bytes");
    line[name] = is_count ? Json(static_cast<int64_t>(value)) : Json(rounded(value));
  }
  return line.dump();
}

std::string headline(const objectives::Metrics& metrics, const std::string& prefix) {
  if (metrics.contains(prefix + "completions/mean_length")) {
    // Distillation has no rewards at all. Another objective may have had none for a step's samples.
    const char* lead = metrics.contains(prefix + "reward_std") ? "reward" : "loss";
    const auto figure = metrics.find(prefix + lead);
    std::string text = figure == metrics.end() ? "no reward" : fmt::format("{} {:.4f}", lead, figure->second);
    for (const auto& [name, unit] : {std::pair{"objective/kl", "a completion"}, {"kl", "a token"}}) {
      if (metrics.contains(prefix + name)) text += fmt::format("  KL {:.4f} {}", metrics.at(prefix + name), unit);
    }
    return fmt::format("{}  length {:.1f}", text, metrics.at(prefix + "completions/mean_length"));
  }
  std::string text = fmt::format("loss {:.4f}", metrics.at(prefix + "loss"));
  for (const auto& [name, title] : {std::pair{"rewards/accuracies", "accuracy"},
                                    {"accuracy", "accuracy"},
                                    {"mean_token_accuracy", "accuracy"},
                                    {"rewards/margins", "margin"}}) {
    if (metrics.contains(prefix + name)) return fmt::format("{}  {} {:.3f}", text, title, metrics.at(prefix + name));
  }
  return text;
}

void append_to_file(const std::filesystem::path& path, std::string_view bytes) {
  std::ofstream file(path, std::ios::app);
  file << bytes;
  file.close();
  if (!file) throw Error("{}: cannot be written ({}).", path.string(), last_system_error());
}

void StepLog::start_after(int64_t step, bool unevaluated) const {
  if (!std::filesystem::exists(file_)) return;
  std::string kept;
  std::ifstream earlier(file_);
  for (std::string text; step > 0 && std::getline(earlier, text);) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);  // A killed run may leave half a line.
    if (!line.contains("step")) continue;
    const bool is_of_training = line.contains("grad_norm") || line.value("held_out", Json()) == Json(false);
    if (line["step"] < step || (line["step"] == step && (is_of_training || !unevaluated))) kept += text + "\n";
  }
  write_file(file_, kept);
}

void StepLog::replay(const std::function<void(int64_t, const objectives::Metrics&)>& take) const {
  std::ifstream lines(file_);
  for (std::string text; std::getline(lines, text);) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!line.contains("step") || !line["step"].is_number()) continue;
    objectives::Metrics metrics;
    for (const auto& [name, value] : line.items()) {
      if (value.is_number() && name != "step") metrics[name] = value;
    }
    take(line["step"], metrics);
  }
}

objectives::Metrics StepLog::results_at(int64_t step) const {
  objectives::Metrics results;
  replay([&](int64_t logged, const objectives::Metrics& metrics) {
    // After an early stop, a step's training line comes after its evaluation.
    const bool has_this_step = results.contains("step") && results.at("step") == static_cast<double>(logged);
    if (logged > step || (has_this_step && metrics.contains("grad_norm"))) return;
    results = metrics;
    results["step"] = static_cast<double>(logged);
  });
  static const std::regex of_the_machine("second|runtime|mfu|bytes");
  std::erase_if(results, [](const auto& figure) { return std::regex_search(figure.first, of_the_machine); });
  return results;
}

void StepLog::append(int64_t step, objectives::Metrics metrics) const {
  metrics["step"] = static_cast<double>(step);
  append(metrics_json(metrics));
}

void StepLog::append(const std::string& line) const { append_to_file(file_, line + "\n"); }

}  // namespace preftune::report
