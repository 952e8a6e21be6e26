#include "data/row_encoder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/columns.h"

namespace preftune {

RowEncoder::RowEncoder(Tokenizer tokenizer, std::optional<ChatTemplate> chat_template, int64_t vocabulary,
                       std::optional<int32_t> end_token)
    : tokenizer_(std::move(tokenizer)),
      chat_template_(std::move(chat_template)),
      vocabulary_(vocabulary),
      end_token_(end_token) {
  if (!chat_template_) return;
  const std::string marker = "TheContentOfThisMessage";
  const auto probe = nlohmann::ordered_json::array({{{"role", "system"}, {"content", marker}},
                                                    {{"role", "user"}, {"content", "A question"}},
                                                    {{"role", "assistant"}, {"content", "An answer"}}});
  try {
    takes_system_ = chat_template_->render(probe, false).find(marker) != std::string::npos;
  } catch (const InputError&) {
    takes_system_ = false;
  }
}

Tokens RowEncoder::checked(Tokens tokens) const {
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

Tokens RowEncoder::encode_rendered(std::string_view text) const { return checked(tokenizer_.encode(text, false)); }

// A token can be predicted only from one before it, so an empty prompt becomes this.
int32_t RowEncoder::start_token() const {
  const std::optional<int32_t> token = tokenizer_.bos_id();
  return token && *token < vocabulary_ ? *token : end_token();
}

int32_t RowEncoder::end_token() const {
  if (end_token_ && *end_token_ >= 0 && *end_token_ < vocabulary_) return *end_token_;
  throw InputError("the model has no end token (name one as eos_token in its tokenizer_config.json)");
}

// The prompt, if there is one, and then each whole text.
std::vector<Tokens> RowEncoder::encode_texts(const RowText& text) const {
  std::vector<std::string_view> views(text.whole.begin(), text.whole.end());
  if (text.prompt) views.insert(views.begin(), *text.prompt);
  std::vector<Tokens> texts = tokenizer_.encode_all(views, /*add_special_tokens=*/!text.templated);
  for (Tokens& tokens : texts) tokens = checked(std::move(tokens));
  for (Tokens& tokens : std::span(texts).last(text.whole.size())) {
    if (!text.templated) {
      while (!tokens.empty() && tokens.back() == end_token()) tokens.pop_back();
      tokens.push_back(end_token());
    }
    if (tokens.empty()) throw InputError("an answer and its prompt are both empty");
  }
  return texts;
}

Row RowEncoder::divide(Tokens prompt, std::span<Tokens> wholes) const {
  Row row{.prompt = std::move(prompt)};
  for (Tokens& whole : wholes) {
    // An answer keeps at least one token.
    const auto end = std::mismatch(row.prompt.begin(), row.prompt.end(), whole.begin(), whole.end() - 1);
    row.prompt.erase(end.first, row.prompt.end());
    row.answers.push_back(std::move(whole));
  }
  for (Tokens& answer : row.answers) answer.erase(answer.begin(), answer.begin() + std::ssize(row.prompt));
  if (row.prompt.empty()) row.prompt = {start_token()};
  return row;
}

Row RowEncoder::encode_row(const RowText& text) const {
  std::vector<Tokens> texts = encode_texts(text);
  if (!text.prompt) return divide({texts.front().front()}, texts);
  return divide(std::move(texts.front()), std::span(texts).subspan(1));
}

std::vector<Row> RowEncoder::encode_apart(const RowText& text) const {
  std::vector<Tokens> texts = encode_texts(text);
  std::vector<Row> rows;
  for (size_t i = 1; i < texts.size(); ++i) rows.push_back(divide(texts.front(), std::span(texts).subspan(i, 1)));
  return rows;
}

// The token within which `before`, a beginning of the text of `tokens`, ends; or the empty range between two.
Range RowEncoder::tokens_at(const Tokens& tokens, const std::string& before) const {
  const Tokens own = encode_rendered(before);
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
  const Tokens tokens = encode_rendered(whole);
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
  return encode_row(renderer.last_turn_of(text));
}

Tokens RowEncoder::encode_prompt(const nlohmann::ordered_json& prompt) const {
  const nlohmann::ordered_json row{{"prompt", prompt}};
  return encode_row(RowRenderer(row, chat_template()).prompt()).prompt;
}

}  // namespace preftune
