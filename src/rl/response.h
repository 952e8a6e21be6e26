// A sampled answer as TRL gives it to reward functions where the tokenizer has a response template, as Gemma 4's has:
// its reasoning apart from its content.
#pragma once

#include <optional>
#include <string>

#include "data/example.h"
#include "hf/model_files.h"
#include "text/tokenizer.h"

namespace preftune::rl {

struct Response {
  std::string reasoning;
  std::string content;  // Without special tokens. Empty if the reasoning never ends.
};

bool has_response_template(const hf::ModelFiles& files);

// Nothing for an answer without reasoning. The prompt may have opened it.
std::optional<Response> split_response(const text::Tokenizer& tokenizer, const data::Tokens& prompt,
                                       const data::Tokens& completion);

// A line of reward_sample() for a conversation, with the two as the fields of its "completion". Any other is unchanged.
std::string with_response(const std::string& sample, const Response& response);

}  // namespace preftune::rl
