#include "data/row_encoder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/columns.h"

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

Row RowEncoder::encode_row(const RowText& text) const {
  Row encoded;
  if (text.prompt) encoded.prompt = encode(*text.prompt, text.templated);
  for (const std::string& whole : text.whole) {
    Tokens tokens = encode(whole, text.templated);
    if (!text.templated) {
      while (!tokens.empty() && tokens.back() == end_token()) tokens.pop_back();
      tokens.push_back(end_token());
    }
    if (tokens.empty()) throw InputError("an answer and its prompt are both empty");
    if (!text.prompt) encoded.prompt = {tokens.front()};
    // An answer keeps at least one token.
    const auto end = std::mismatch(encoded.prompt.begin(), encoded.prompt.end(), tokens.begin(), tokens.end() - 1);
    encoded.prompt.erase(end.first, encoded.prompt.end());
    encoded.answers.push_back(std::move(tokens));
  }
  for (Tokens& answer : encoded.answers) answer.erase(answer.begin(), answer.begin() + std::ssize(encoded.prompt));
  if (encoded.prompt.empty()) encoded.prompt = {start_token()};
  return encoded;
}

// The token within which `before`, a beginning of the text of `tokens`, ends; or the empty range between two.
Range RowEncoder::tokens_at(const Tokens& tokens, const std::string& before) const {
  const Tokens own = encode(before, true);
  const int64_t shared = std::ranges::mismatch(own, tokens).in1 - own.begin();
  // The last shared token is decoded too, since a decoder may strip the space from its first token.
  const int64_t from = std::max<int64_t>(shared - 1, 0);
  const auto bytes = [&](const Tokens& of, int64_t end) {
    return tokenizer_.decode(std::span(of).subspan(from, end - from), false).size();
  };
  const size_t wanted = bytes(own, std::ssize(own));
  int64_t end = shared;
  while (end < std::ssize(tokens) && bytes(tokens, end) < wanted) ++end;
  return {bytes(tokens, end) > wanted ? end - 1 : end, end};
}

std::vector<bool> RowEncoder::assistant_tokens(const RowText& text, const Row& row) const {
  const std::string& whole = text.whole.front();
  const Tokens tokens = encode(whole, true);
  std::vector<bool> said(tokens.size());
  for (const Range bytes : text.assistant) {
    if (bytes.empty()) continue;
    const int64_t begin = tokens_at(tokens, whole.substr(0, bytes.begin)).begin;
    const Range last = tokens_at(tokens, whole.substr(0, bytes.end));
    // A turn may seem to reach into the special token that opens the next, if the text's closing one is spelt alike.
    const int64_t end = !last.empty() && tokenizer_.is_special(tokens[last.begin]) ? last.begin : last.end;
    for (int64_t i = begin; i < end; ++i) said[i] = true;
  }
  return {said.end() - std::ssize(row.answers.front()), said.end()};
}

Row RowEncoder::encode_completion(const nlohmann::ordered_json& row) const {
  const RowRenderer renderer(row, chat_template());
  const std::string_view name = whole_text_column(row, "");
  if (name.empty()) {
    if (!has_column(row, "prompt") || !has_column(row, "completion")) {
      throw InputError("\"prompt\" with \"completion\", or \"messages\", or \"text\" is needed ({})",
                       list_columns(row));
    }
    return encode_row(renderer.prompt_with({&text_column(row, "completion")}));
  }
  const nlohmann::ordered_json& text = text_column(row, name);
  if (text.is_string() || text.size() == 1) return encode_row(renderer.undivided(text));
  // As in a pair of conversations, the last turn is the answer, so a long one is cut in the same way.
  nlohmann::ordered_json without_prompt = row;
  without_prompt.erase("prompt");
  return encode_row(RowRenderer(without_prompt, chat_template()).prompt_with({&text}));
}

Tokens RowEncoder::encode_prompt(const nlohmann::ordered_json& prompt) const {
  const nlohmann::ordered_json row{{"prompt", prompt}};
  return encode_row(RowRenderer(row, chat_template()).prompt()).prompt;
}

Cuts cut_to_fit(Row& row, const LengthLimits& limits) {
  int64_t longest = 0;
  for (const Tokens& answer : row.answers) longest = std::max(longest, std::ssize(answer));
  const int64_t allowed = row.answers.empty() ? limits.prompt : std::max(limits.row - longest, limits.prompt);
  const int64_t kept = std::min(std::ssize(row.prompt), allowed);
  const Cuts cuts{.prompt = (kept < std::ssize(row.prompt)), .answer = (kept + longest > limits.row)};
  row.prompt.erase(row.prompt.begin(), row.prompt.end() - kept);
  for (Tokens& answer : row.answers) answer.resize(std::min(std::ssize(answer), limits.row - kept));
  if (!row.carries_loss.empty()) row.carries_loss.resize(row.answers.front().size());
  return cuts;
}

Cuts cut_for_reward(Row& row, const LengthLimits& limits) {
  Tokens ends;
  ends.reserve(row.answers.size());
  for (const Tokens& answer : row.answers) ends.push_back(answer.back());
  const Cuts cuts = cut_to_fit(row, limits);
  for (size_t i = 0; i < ends.size(); ++i) row.answers[i].back() = ends[i];
  return cuts;
}

}  // namespace preftune
