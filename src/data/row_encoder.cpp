#include "data/row_encoder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/error.h"
#include "data/chat_format.h"
#include "data/token_places.h"

namespace preftune::data {

RowEncoder::RowEncoder(text::Tokenizer tokenizer, std::optional<text::ChatTemplate> chat_template, int64_t vocabulary,
                       std::optional<int32_t> end_token)
    : tokenizer_(std::move(tokenizer)), vocabulary_(vocabulary), end_token_(end_token) {
  if (!chat_template) return;
  const std::string end = end_token ? tokenizer_.decode({&*end_token, 1}, false) : "";
  format_ = std::make_shared<const ChatFormat>(std::move(*chat_template), tokenizer_, std::string(trimmed(end)));
}

const text::ChatTemplate* RowEncoder::chat_template() const { return format_ ? &format_->chat_template() : nullptr; }

Tokens RowEncoder::checked(Tokens tokens) const {
  while (tokens.size() > 1 && tokens[0] == tokenizer_.bos_id() && tokens[1] == tokens[0]) tokens.erase(tokens.begin());
  for (const int32_t& token : tokens) {
    if (token < vocabulary_) continue;
    throw InputError(
        "the token \"{}\" has id {}, but the model has only {} embeddings. To add some, train all weights, or put all "
        "embeddings and the head in lora_modules_to_save",
        tokenizer_.decode({&token, 1}, false), token, vocabulary_);
  }
  return tokens;
}

Tokens RowEncoder::encode_rendered(std::string_view text) const { return checked(tokenizer_.encode(text, false)); }

// A token can be predicted only from one before it, so an empty prompt becomes this.
int32_t RowEncoder::start_token() const {
  const std::optional<int32_t> token = tokenizer_.bos_id();
  return token && *token < vocabulary_ ? *token : end_token();
}

int32_t RowEncoder::end_token() const {
  if (end_token_ && *end_token_ >= 0 && *end_token_ < vocabulary_) return *end_token_;
  throw InputError("the model has no EOS token (name one as eos_token in its tokenizer_config.json)");
}

// The prompt, if there is one, and then each whole text.
std::vector<Tokens> RowEncoder::encode_texts(const RowText& text) const {
  std::vector<std::string_view> views(text.whole.begin(), text.whole.end());
  if (text.prompt) views.insert(views.begin(), *text.prompt);
  std::vector<Tokens> texts = tokenizer_.encode_all(views, /*add_special_tokens=*/!text.is_templated());
  for (Tokens& tokens : texts) tokens = checked(std::move(tokens));
  for (Tokens& tokens : std::span(texts).last(text.whole.size())) {
    if (!text.is_templated()) {
      while (!tokens.empty() && tokens.back() == end_token()) tokens.pop_back();
      tokens.push_back(end_token());
    }
    if (tokens.empty()) throw InputError("a completion and its prompt are both empty");
  }
  return texts;
}

Example RowEncoder::divide(Tokens prompt, std::span<Tokens> wholes) const {
  Example row{.prompt = std::move(prompt)};
  for (Tokens& whole : wholes) {
    // An answer keeps at least one token.
    const auto end = std::mismatch(row.prompt.begin(), row.prompt.end(), whole.begin(), whole.end() - 1);
    row.prompt.erase(end.first, row.prompt.end());
    row.completions.push_back({std::move(whole)});
  }
  for (Completion& answer : row.completions)
    answer.tokens.erase(answer.tokens.begin(), answer.tokens.begin() + std::ssize(row.prompt));
  if (row.prompt.empty()) row.prompt = {start_token()};
  return row;
}

Example RowEncoder::encode_row(const RowText& text) const {
  std::vector<Tokens> texts = encode_texts(text);
  const std::vector<bool> trained = text.trained ? trained_tokens(text, texts.back()) : std::vector<bool>{};
  Example row = text.prompt ? divide(std::move(texts.front()), std::span(texts).subspan(1))
                            : divide({texts.front().front()}, texts);
  if (!text.trained) return row;
  Completion& first = row.completions.front();
  first.loss_mask.assign(trained.end() - std::ssize(first), trained.end());
  return row;
}

std::vector<Example> RowEncoder::encode_apart(const RowText& text) const {
  std::vector<Tokens> texts = encode_texts(text);
  std::vector<Example> rows;
  for (size_t i = 1; i < texts.size(); ++i) rows.push_back(divide(texts.front(), std::span(texts).subspan(i, 1)));
  return rows;
}

std::vector<bool> RowEncoder::trained_tokens(const RowText& text, const Tokens& tokens) const {
  const TokenPlaces places(tokenizer_, text.whole.front(), tokens);
  std::vector<bool> said(tokens.size());
  for (const Range bytes : text.trained.value()) {
    if (bytes.empty()) continue;
    const Range last = places.at(bytes.end);
    // A turn may seem to reach into the special token that opens the next, if the text's closing one is spelt alike.
    const int64_t end = !last.empty() && tokenizer_.is_special(tokens[last.begin]) ? last.begin : last.end;
    for (int64_t i = places.at(bytes.begin).begin; i < end; ++i) said[i] = true;
  }
  return said;
}

Tokens RowEncoder::encode_prompt(const nlohmann::ordered_json& row) const {
  return encode_row(RowRenderer(row, chat_format()).prompt()).prompt;
}

}  // namespace preftune::data
