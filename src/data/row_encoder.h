// From a row of a file to tokens: one path for every objective.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "data/example.h"
#include "data/row_text.h"
#include "data/settings.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace preftune::data {

// Its methods throw InputError, which does not name the place.
class RowEncoder {
 public:
  // `vocabulary` is the number of rows in the model's embedding. `end_token` closes an answer that is a string.
  RowEncoder(text::Tokenizer tokenizer, std::optional<text::ChatTemplate> chat_template, int64_t vocabulary,
             std::optional<int32_t> end_token);

  const text::Tokenizer& tokenizer() const { return tokenizer_; }
  // Both are null if the model has no chat template.
  const ChatFormat* chat_format() const { return format_.get(); }
  const text::ChatTemplate* chat_template() const;

  // The shared prompt is the longest run of tokens that the prompt alone and all whole texts begin with, so no text
  // is lost where a token spans the prompt's end. An undivided text's first token is its prompt. A token
  // carries loss if it holds any of the bytes `text.trained`.
  Example encode_row(const RowText& text) const;

  // Each answer to the prompt as a row of its own.
  std::vector<Example> encode_apart(const RowText& text) const;

  // What a chat template wrote, with no more than one start token.
  Tokens encode_rendered(std::string_view text) const;

  // A row's "prompt": a string as it stands, or a conversation followed by the template's opening of an answer.
  Tokens encode_prompt(const nlohmann::ordered_json& row) const;

 private:
  Tokens checked(Tokens tokens) const;
  std::vector<Tokens> encode_texts(const RowText& text) const;
  Example divide(Tokens prompt, std::span<Tokens> wholes) const;
  std::vector<bool> trained_tokens(const RowText& text, const Tokens& tokens) const;
  int32_t start_token() const;
  int32_t end_token() const;

  text::Tokenizer tokenizer_;
  std::shared_ptr<const ChatFormat> format_;
  int64_t vocabulary_;
  std::optional<int32_t> end_token_;
};

}  // namespace preftune::data
