// A sample as each kind of reward reads it: one line of JSON, with its row's columns.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "data/example.h"
#include "text/tokenizer.h"

namespace preftune::rl {

// One line of valid UTF-8: `row`, which is a JSON object that has a "prompt", with the text as its "completion", and
// the ids, if there are any, as its "completion_ids".
std::string reward_sample(std::string_view row, std::string_view completion, std::span<const int32_t> ids = {});

// An episode's "prompt" has what its environment added.
class RewardSamples {
 public:
  // `splits_reasoning` is for the functions, as has_response_template() says.
  RewardSamples(const text::Tokenizer& tokenizer, bool splits_reasoning)
      : tokenizer_(tokenizer), splits_reasoning_(splits_reasoning) {}

  // An episode's "completion" is the text of the model's last turn, and "messages" has its transcript.
  std::string for_command(const data::Example& row, const data::Completion& sample) const;
  // For these two it is the list of the messages after the prompt.
  std::string for_functions(const data::Example& row, const data::Completion& sample) const;
  std::string for_model(const data::Example& row, const data::Completion& sample) const;

 private:
  const text::Tokenizer& tokenizer_;
  bool splits_reasoning_;
};

}  // namespace preftune::rl
