#include "data/row_encoder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/pair_text.h"

namespace preftune {

Tokens RowEncoder::encode(const std::string& text, bool templated) const {
  Tokens tokens = tokenizer_.encode(text, /*add_special_tokens=*/!templated);
  while (tokens.size() > 1 && tokens[0] == tokenizer_.bos_id() && tokens[1] == tokens[0]) tokens.erase(tokens.begin());
  for (const int32_t& token : tokens) {
    if (token < vocabulary_) continue;
    throw InputError(
        "the token \"{}\" has id {}, but the model has only {} embeddings. To add some, train all weights, or put the "
        "embedding and the head in lora_modules_to_save",
        tokenizer_.decode({&token, 1}, false), token, vocabulary_);
  }
  return tokens;
}

// A token can be predicted only from one before it, so an empty prompt becomes this.
int32_t RowEncoder::start_token() const {
  const std::optional<int32_t> token = tokenizer_.bos_id();
  return token && *token < vocabulary_ ? *token : end_token();
}

int32_t RowEncoder::end_token() const {
  if (end_token_ && *end_token_ >= 0 && *end_token_ < vocabulary_) return *end_token_;
  throw InputError("the model has no end token (name one as eos_token in its tokenizer_config.json)");
}

Row RowEncoder::encode_pair(const nlohmann::ordered_json& row) const {
  const PairText text = pair_text(row, chat_template());
  Row encoded{.prompt = encode(text.prompt, text.templated)};
  for (const std::string& whole : text.whole) {
    Tokens tokens = encode(whole, text.templated);
    if (!text.templated) {
      while (!tokens.empty() && tokens.back() == end_token()) tokens.pop_back();
      tokens.push_back(end_token());
    }
    if (tokens.empty()) throw InputError("an answer and its prompt are both empty");
    // An answer keeps at least one token.
    const auto end = std::mismatch(encoded.prompt.begin(), encoded.prompt.end(), tokens.begin(), tokens.end() - 1);
    encoded.prompt.erase(end.first, encoded.prompt.end());
    encoded.answers.push_back(std::move(tokens));
  }
  for (Tokens& answer : encoded.answers) answer.erase(answer.begin(), answer.begin() + std::ssize(encoded.prompt));
  if (encoded.prompt.empty()) encoded.prompt = {start_token()};
  return encoded;
}

Tokens RowEncoder::encode_prompt(const nlohmann::ordered_json& prompt) const {
  Tokens tokens;
  if (prompt.is_string()) {
    tokens = encode(prompt.get<std::string>(), false);
  } else if (prompt.is_array()) {
    check_conversation(prompt, "prompt");
    if (!chat_template_) throw InputError("the model has no chat template (give one with chat_template)");
    tokens = encode(chat_template_->render(prompt, true), true);
  } else {
    throw InputError("\"prompt\" must be a string or a list of messages");
  }
  return tokens.empty() ? Tokens{start_token()} : tokens;
}

Cuts cut_to_fit(Row& row, const LengthLimits& limits) {
  const int64_t longest = std::ssize(*std::ranges::max_element(row.answers, {}, &Tokens::size));
  const int64_t kept = std::min(std::ssize(row.prompt), std::max(limits.row - longest, limits.prompt));
  const Cuts cuts{.prompt = kept<std::ssize(row.prompt), .answer = kept + longest> limits.row};
  row.prompt.erase(row.prompt.begin(), row.prompt.end() - kept);
  for (Tokens& answer : row.answers) answer.resize(std::min(std::ssize(answer), limits.row - kept));
  return cuts;
}

}  // namespace preftune
