// From a row of a file to tokens: one path for every objective.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "data/row.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace preftune {

// Its methods throw InputError, which does not name the place.
class RowEncoder {
 public:
  // `vocabulary` is the number of rows in the model's embedding. `end_token` closes an answer that is a string.
  RowEncoder(Tokenizer tokenizer, std::optional<ChatTemplate> chat_template, int64_t vocabulary,
             std::optional<int32_t> end_token)
      : tokenizer_(std::move(tokenizer)),
        chat_template_(std::move(chat_template)),
        vocabulary_(vocabulary),
        end_token_(end_token) {}

  const Tokenizer& tokenizer() const { return tokenizer_; }
  const ChatTemplate* chat_template() const { return chat_template_ ? &*chat_template_ : nullptr; }

  // The shared prompt is the longest run of tokens that the prompt alone and both whole texts begin with, so no text
  // is lost where a token spans the seam.
  Row encode_pair(const nlohmann::ordered_json& row) const;

  // A string as it stands, or a conversation followed by the template's opening of an answer.
  Tokens encode_prompt(const nlohmann::ordered_json& prompt) const;

 private:
  Tokens encode(const std::string& text, bool templated) const;
  int32_t start_token() const;
  int32_t end_token() const;

  Tokenizer tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  int64_t vocabulary_;
  std::optional<int32_t> end_token_;
};

struct LengthLimits {
  int64_t row = 0;     // The prompt and any one answer.
  int64_t prompt = 0;  // What a prompt may keep however long the answers are. Less than `row`.
};

struct Cuts {
  bool prompt = false;
  bool answer = false;
};

// The prompt loses its oldest tokens, as far as needed and allowed. Then each answer loses its end.
Cuts cut_to_fit(Row& row, const LengthLimits& limits);

}  // namespace preftune
