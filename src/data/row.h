// One row of a data set, as the model sees it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace preftune::data {

using Tokens = std::vector<int32_t>;

// Places in Row::answers, for a pair.
inline constexpr size_t kChosen = 0;
inline constexpr size_t kRejected = 1;

// What an objective takes from a data set.
enum class RowShape : uint8_t {
  kPair,        // Two answers, the chosen one first.
  kRanking,     // A pair, or any number of answers from the best to the worst.
  kUnpaired,    // One answer, which is desirable or not.
  kCompletion,  // One answer, or a whole text.
  kPrompt,      // No answer: they are sampled.
};

// What PPO and GRPO know of a sampled answer. Each list has one value a token, or is empty if it is not needed.
struct Sample {
  int64_t number = 0;  // In its step. It decides every draw.
  bool ended = false;  // With an end token, and not at the length limit.
  double reward = 0;
  std::vector<float> old_logprobs;
  std::vector<float> reference_logprobs;
  std::vector<float> old_values;
  std::vector<float> advantages;
  std::vector<float> returns;
};

struct Row {
  Tokens prompt;                 // Never empty.
  std::vector<Tokens> answers;   // None is empty.
  int64_t line = 0;              // In its file, from 1.
  std::vector<float> reference;  // Each answer's log-probability under the reference model, once that is known.
  std::vector<float> preview;    // The same under the policy, if the objective asks for it before a step.

  float margin = 0;                // A reward model's pair.
  bool ranked = false;             // The answers came as a ranking, and not as a pair.
  bool desirable = true;           // An unpaired row.
  Row* mismatched = nullptr;       // An unpaired row's prompt with another row's answer.
  std::vector<bool> carries_loss;  // For each token of a row's only answer. Empty: all do.
  std::string columns;             // A prompt's whole row, as JSON.
  std::vector<Sample> samples;     // One for each answer, if they were sampled.

  // The prompt counts once.
  int64_t tokens() const {
    int64_t count = std::ssize(prompt);
    for (const Tokens& answer : answers) count += std::ssize(answer);
    return count;
  }
};

// Rows that are worked on together. They belong to a data set that outlives the batch.
using Batch = std::vector<Row*>;

inline Batch batch_of(std::vector<Row>& rows) {
  Batch batch;
  batch.reserve(rows.size());
  for (Row& row : rows) batch.push_back(&row);
  return batch;
}

}  // namespace preftune::data
