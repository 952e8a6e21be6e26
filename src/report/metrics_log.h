// metrics.jsonl, and the line that the log shows of it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "objectives/objective.h"

namespace preftune::report {

// One object, with "step" first if there is one. A value that is not finite becomes null.
std::string metrics_json(const objectives::Metrics& metrics);

// "loss 0.6931  accuracy 0.50", with whichever second metric says most about this objective. The loss on sampled
// answers says little, so they show their reward.
std::string headline(const objectives::Metrics& metrics, const std::string& prefix);

// Makes the file if there is none. Throws Error.
void append_to_file(const std::filesystem::path& path, std::string_view bytes);

// A file of JSON lines, each with its "step".
class StepLog {
 public:
  explicit StepLog(std::filesystem::path file) : file_(std::move(file)) {}

  // Keeps only the lines up to `step` that an earlier run left, and none unless that is positive. If the evaluation
  // at that step is still to come, its lines go too.
  void start_after(int64_t step, bool unevaluated) const;
  void append(const std::string& line) const;
  void append(int64_t step, objectives::Metrics metrics) const;
  // Gives each line's step and its other finite figures.
  void replay(const std::function<void(int64_t, const objectives::Metrics&)>& take) const;

  // The finite figures of the last line up to `step`, which is its evaluation if it had one. Speed and memory are left
  // out.
  objectives::Metrics results_at(int64_t step) const;

 private:
  std::filesystem::path file_;
};

}  // namespace preftune::report
