#include "data/row_text.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>

#include "base/ascii.h"
#include "base/error.h"
#include "data/assistant_turns.h"
#include "data/cells.h"
#include "data/columns.h"

namespace preftune {
namespace {

using Json = nlohmann::ordered_json;

bool is_space(char byte) { return std::isspace(static_cast<unsigned char>(byte)) != 0; }

bool is_word_boundary(std::string_view text, size_t at) {
  if (at == 0 || at == text.size() || is_space(text[at]) || is_space(text[at - 1])) return true;
  // In UTF-8 such a byte starts a character of the scripts that put no spaces between words.
  return static_cast<unsigned char>(text[at]) >= 0xE3;
}

// A final space goes with the answers, whose first token holds it.
std::string shared_words(const std::vector<std::string>& texts) {
  const std::string& first = texts.front();
  size_t end = first.size();
  for (const std::string& text : texts)
    end = std::min<size_t>(end, std::ranges::mismatch(first, text).in1 - first.begin());
  while (!std::ranges::all_of(texts, [&](const std::string& text) { return is_word_boundary(text, end); })) --end;
  return first.substr(0, end > 0 && first[end - 1] == ' ' ? end - 1 : end);
}

RowText from_strings(const Json& prompt, const Answers& answers) {
  RowText text{.prompt = prompt.is_null() ? "" : prompt.get<std::string>()};
  for (const Json* answer : answers) text.whole.push_back(*text.prompt + answer->get<std::string>());
  if (prompt.is_null()) text.prompt = shared_words(text.whole);
  return text;
}

Json as_messages(const Json& value, const char* role) {
  return value.is_string() ? Json::array({Json{{"role", role}, {"content", value}}}) : value;
}

// How many messages both begin with. The order of a message's fields does not matter.
size_t shared_turns(const Json& a, const Json& b) {
  size_t turns = 0;
  const auto same = [](const Json& x, const Json& y) { return x == y || nlohmann::json(x) == nlohmann::json(y); };
  while (turns < std::min(a.size(), b.size()) && same(a[turns], b[turns])) ++turns;
  return turns;
}

Json template_variables(const Json& row) {
  const Json& extra = column(row, "chat_template_kwargs");
  Json variables = extra.is_object() ? extra : Json::object();
  if (const Json& tools = column(row, "tools"); !is_blank(tools)) {
    // Columnar formats hold tools as JSON text.
    variables["tools"] = tools.is_string() ? structure_in(tools) : tools;
    if (!variables["tools"].is_array()) throw InputError("\"tools\" is not a list");
  }
  return variables;
}

// Some templates pass over a role that they do not know, without a word.
void check_roles_are_rendered(const Json& messages, const std::string& text, const ChatTemplate& chat_template,
                              const Json& variables) {
  constexpr size_t kNoAccident = 24;  // Content so long is not in the text by chance, which saves a rendering.
  const std::string marker = "TheContentOfThisMessage";
  std::set<std::string> checked{"user", "assistant"};
  for (size_t i = 0; i < messages.size(); ++i) {
    const auto role = messages[i]["role"].get<std::string>();
    if (!column(messages[i], "content").is_string() || !checked.insert(role).second) continue;
    const std::string_view content = trimmed(column(messages[i], "content").get_ref<const std::string&>());
    if (content.size() >= kNoAccident && text.find(content) != std::string::npos) continue;
    Json marked = messages;
    marked[i]["content"] = marker;
    if (chat_template.render(marked, false, variables).find(marker) != std::string::npos) continue;
    throw InputError("the chat template leaves out message {}, whose role is \"{}\"", i + 1, role);
  }
}

// The bytes of an end token with which the last message closes itself, though the template closes it with the same.
size_t doubled_end(const Json& messages, std::string_view text) {
  const Json& last = column(messages.back(), "content");
  const std::string_view content = last.is_string() ? std::string_view(last.get_ref<const std::string&>()) : "";
  if (!content.ends_with('>') || content.find('<') == std::string_view::npos) return 0;
  const std::string token(content.substr(content.rfind('<')));
  return trimmed(text).ends_with(token + token) && !content.ends_with(token + token) ? token.size() : 0;
}

}  // namespace

Json shared_history(const Answers& conversations) {
  const Json& first = *conversations.front();
  size_t turns = first.size() - 1;
  for (size_t i = 1; i < conversations.size(); ++i) {
    turns = std::min({turns, shared_turns(first, *conversations[i]), conversations[i]->size() - 1});
  }
  if (turns == 0) throw InputError("the answers do not begin with the same message, as a prompt");
  return Json::array_t(first.begin(), first.begin() + static_cast<int64_t>(turns));
}

std::string RowRenderer::render(const Json& messages, bool add_generation_prompt) const {
  if (chat_template_ == nullptr) {
    throw InputError("the row is a conversation, but the model has no chat template (give one with chat_template)");
  }
  return chat_template_->render(messages, add_generation_prompt, template_variables(row_));
}

void RowRenderer::add_whole(RowText& text, const Json& messages) const {
  std::string whole = render(messages, false);
  if (const size_t bytes = doubled_end(messages, whole); bytes > 0) {
    Json mended = messages;
    auto& content = find_column(mended.back(), "content")->get_ref<std::string&>();
    content.resize(content.size() - bytes);
    return add_whole(text, mended);
  }
  const Json variables = template_variables(row_);
  check_roles_are_rendered(messages, whole, *chat_template_, variables);
  text.whole.push_back(std::move(whole));
  if (find_assistant_) text.assistant = assistant_bytes(*chat_template_, messages, variables);
}

RowText RowRenderer::from_conversations(const Json& given, const Answers& answers) const {
  const bool are_replies = answers[0]->is_string() || (*answers[0])[0]["role"] == "assistant";
  // Many data sets repeat the question as a string beside whole conversations, which then say it all.
  const bool has_prompt = given.is_array() || (given.is_string() && are_replies);
  const Json prompt = has_prompt ? as_messages(given, "user") : shared_history(answers);
  RowText text{.prompt = render(prompt, prompt.back()["role"] != "assistant"), .templated = true};
  for (const Json* answer : answers) {
    if (!has_prompt ||
        (answer->is_array() && answer->size() > prompt.size() && shared_turns(*answer, prompt) == prompt.size())) {
      add_whole(text, *answer);
      continue;
    }
    Json side = as_messages(*answer, "assistant");
    side.insert(side.begin(), prompt.begin(), prompt.end());
    add_whole(text, side);
  }
  return text;
}

RowText RowRenderer::prompt() const {
  const Json& prompt = text_column(row_, "prompt");
  if (prompt.is_string()) return {.prompt = prompt.get<std::string>()};
  RowText text{.prompt = render(prompt, true), .templated = true};
  check_roles_are_rendered(prompt, *text.prompt, *chat_template_, template_variables(row_));
  return text;
}

RowText RowRenderer::prompt_with(const Answers& answers) const {
  const Json& prompt = column(row_, "prompt");
  if (!prompt.is_null()) text_column(row_, "prompt");
  const bool strings = answers.front()->is_string();
  if (std::ranges::any_of(answers, [&](const Json* answer) { return answer->is_string() != strings; })) {
    throw InputError("one of the answers is a string and another a list of messages");
  }
  return strings && !prompt.is_array() ? from_strings(prompt, answers) : from_conversations(prompt, answers);
}

RowText RowRenderer::last_turn_of(const Json& messages) const { return from_conversations(nullptr, {&messages}); }

RowText RowRenderer::undivided(const Json& text) const {
  if (text.is_string()) return {.whole = {text.get<std::string>()}};
  RowText rendered{.templated = true};
  add_whole(rendered, text);
  return rendered;
}

}  // namespace preftune
