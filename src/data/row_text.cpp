#include "data/row_text.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>

#include "base/error.h"
#include "data/assistant_turns.h"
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
  while (turns < std::min(a.size(), b.size()) && nlohmann::json(a[turns]) == nlohmann::json(b[turns])) ++turns;
  return turns;
}

Json template_variables(const Json& row) {
  const Json& extra = column(row, "chat_template_kwargs");
  Json variables = extra.is_object() ? extra : Json::object();
  if (const Json& tools = column(row, "tools"); !tools.is_null()) {
    // Columnar formats hold tools as JSON text.
    variables["tools"] = tools.is_string() ? Json::parse(tools.get<std::string>(), nullptr, false) : tools;
    if (!variables["tools"].is_array()) throw InputError("\"tools\" is not a list");
  }
  return variables;
}

// Some templates pass over a role that they do not know, without a word.
void check_roles_are_rendered(const Json& messages, const ChatTemplate& chat_template, const Json& variables) {
  const std::string marker = "TheContentOfThisMessage";
  std::set<std::string> checked{"user", "assistant"};
  for (size_t i = 0; i < messages.size(); ++i) {
    const auto role = messages[i]["role"].get<std::string>();
    if (!column(messages[i], "content").is_string() || !checked.insert(role).second) continue;
    Json marked = messages;
    marked[i]["content"] = marker;
    if (chat_template.render(marked, false, variables).find(marker) != std::string::npos) continue;
    throw InputError("the chat template leaves out message {}, whose role is \"{}\"", i + 1, role);
  }
}

}  // namespace

std::string RowRenderer::render(const Json& messages, bool add_generation_prompt) const {
  if (chat_template_ == nullptr) {
    throw InputError("the row is a conversation, but the model has no chat template (give one with chat_template)");
  }
  return chat_template_->render(messages, add_generation_prompt, template_variables(row_));
}

void RowRenderer::add_whole(RowText& text, const Json& messages) const {
  text.whole.push_back(render(messages, false));
  const Json variables = template_variables(row_);
  check_roles_are_rendered(messages, *chat_template_, variables);
  if (find_assistant_) text.assistant = assistant_bytes(*chat_template_, messages, variables);
}

RowText RowRenderer::from_conversations(const Json& given, const Answers& answers) const {
  std::vector<Json> sides;
  sides.reserve(answers.size());
  for (const Json* answer : answers) sides.push_back(as_messages(*answer, "assistant"));
  Json prompt = Json::array();
  // Many data sets repeat the question as a string beside whole conversations, which then say it all.
  if (given.is_array() || (given.is_string() && sides[0][0]["role"] == "assistant")) {
    prompt = as_messages(given, "user");
    for (Json& side : sides) {
      const bool repeats_prompt = side.size() > prompt.size() && shared_turns(side, prompt) == prompt.size();
      if (!repeats_prompt) side.insert(side.begin(), prompt.begin(), prompt.end());
    }
  } else {
    size_t turns = sides[0].size();
    for (const Json& side : sides) turns = std::min({turns, shared_turns(sides[0], side), side.size() - 1});
    if (turns == 0) throw InputError("the answers do not begin with the same message, as a prompt");
    prompt.insert(prompt.end(), sides[0].begin(), sides[0].begin() + static_cast<int64_t>(turns));
  }
  RowText text{.prompt = render(prompt, prompt.back()["role"] != "assistant"), .templated = true};
  for (const Json& side : sides) add_whole(text, side);
  return text;
}

RowText RowRenderer::prompt() const {
  const Json& prompt = text_column(row_, "prompt");
  if (prompt.is_string()) return {.prompt = prompt.get<std::string>()};
  RowText text{.prompt = render(prompt, true), .templated = true};
  check_roles_are_rendered(prompt, *chat_template_, template_variables(row_));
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

RowText RowRenderer::undivided(const Json& text) const {
  if (text.is_string()) return {.whole = {text.get<std::string>()}};
  RowText rendered{.templated = true};
  add_whole(rendered, text);
  return rendered;
}

}  // namespace preftune
