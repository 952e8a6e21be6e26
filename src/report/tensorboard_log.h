// Metrics as a TensorBoard event file, under the tags that transformers' Trainer gives them.
#pragma once

#include <filesystem>

#include "objectives/objective.h"

namespace preftune::report {

// Both methods throw if the file cannot be written.
class TensorBoardLog {
 public:
  // Replaces the file that an earlier job of `output_dir` has left in `folder`, and keeps of it what StepLog would.
  TensorBoardLog(const std::filesystem::path& folder, const std::filesystem::path& output_dir, int64_t step,
                 bool unevaluated);

  void append(int64_t step, const objectives::Metrics& metrics) const;

 private:
  std::filesystem::path file_;
};

}  // namespace preftune::report
