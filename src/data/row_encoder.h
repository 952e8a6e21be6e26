// From a row of a file to tokens: one path for every objective.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "data/row.h"
#include "data/row_text.h"
#include "data/settings.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace preftune {

// Its methods throw InputError, which does not name the place.
class RowEncoder {
 public:
  // `vocabulary` is the number of rows in the model's embedding. `end_token` closes an answer that is a string.
  RowEncoder(Tokenizer tokenizer, std::optional<ChatTemplate> chat_template, int64_t vocabulary,
             std::optional<int32_t> end_token);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  const ChatTemplate* chat_template() const { return chat_template_ ? &*chat_template_ : nullptr; }
  // False if the template refuses a system message, or leaves it out.
  bool takes_system() const { return takes_system_; }

  // The shared prompt is the longest run of tokens that the prompt alone and all whole texts begin with, so no text
  // is lost where a token spans the seam. An undivided text's first token is its prompt.
  Row encode_row(const RowText& text) const;

  // Each answer to the prompt as a row of its own.
  std::vector<Row> encode_apart(const RowText& text) const;

  // For each token of `row`'s only answer, whether it holds any of the bytes `text.assistant`.
  std::vector<bool> assistant_tokens(const RowText& text, const Row& row) const;

  // One text for a reward model, with the tokens that training gives it: "prompt" and "completion", or "messages", or
  // "text". It has one answer, and is not yet cut.
  Row encode_completion(const nlohmann::ordered_json& row) const;

  // A string as it stands, or a conversation followed by the template's opening of an answer.
  Tokens encode_prompt(const nlohmann::ordered_json& prompt) const;

 private:
  Tokens checked(Tokens tokens) const;
  Tokens encode_rendered(std::string_view text) const;
  std::vector<Tokens> encode_texts(const RowText& text) const;
  Row divide(Tokens prompt, std::span<Tokens> wholes) const;
  Range tokens_at(const Tokens& tokens, const std::string& before) const;
  int32_t start_token() const;
  int32_t end_token() const;

  Tokenizer tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  int64_t vocabulary_;
  std::optional<int32_t> end_token_;
  bool takes_system_ = true;
};

}  // namespace preftune
