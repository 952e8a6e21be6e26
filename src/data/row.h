// One row of a data set, as the model sees it.
#pragma once

#include <cstdint>
#include <vector>

namespace preftune {

using Tokens = std::vector<int32_t>;

// Places in Row::answers, for a pair.
inline constexpr size_t kChosen = 0;
inline constexpr size_t kRejected = 1;

struct Row {
  Tokens prompt;                 // Never empty.
  std::vector<Tokens> answers;   // None is empty.
  int64_t line = 0;              // In its file, from 1.
  std::vector<float> reference;  // Each answer's log-probability under the reference model, once that is known.

  // The prompt counts once.
  int64_t tokens() const {
    int64_t count = std::ssize(prompt);
    for (const Tokens& answer : answers) count += std::ssize(answer);
    return count;
  }
};

// Rows that are worked on together. They belong to a data set that outlives the batch.
using Batch = std::vector<Row*>;

}  // namespace preftune
