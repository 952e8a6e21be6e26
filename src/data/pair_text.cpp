#include "data/pair_text.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>

#include "base/error.h"

namespace preftune {
namespace {

using Json = nlohmann::ordered_json;

// Null if the row has no such column.
const Json& column(const Json& row, const char* name) {
  static const Json absent;
  const auto found = row.find(name);
  return found == row.end() ? absent : *found;
}

void check_column(const Json& row, const char* name) {
  const Json& value = column(row, name);
  if (!row.contains(name)) {
    std::string names;
    for (const auto& item : row.items()) names += (names.empty() ? "" : ", ") + item.key();
    throw InputError("\"{}\" is missing (the row has {})", name, names.empty() ? "no columns" : names);
  }
  if (value.is_array()) {
    check_conversation(value, name);
  } else if (!value.is_string()) {
    throw InputError("\"{}\" is of type {}, where a string or a list of messages is needed", name, value.type_name());
  }
}

bool is_space(char byte) { return std::isspace(static_cast<unsigned char>(byte)) != 0; }

bool is_word_boundary(std::string_view text, size_t at) {
  if (at == 0 || at == text.size() || is_space(text[at]) || is_space(text[at - 1])) return true;
  // In UTF-8 such a byte starts a character of the scripts that put no spaces between words.
  return static_cast<unsigned char>(text[at]) >= 0xE3;
}

// A final space goes with the answers, whose first token holds it.
std::string shared_words(const std::string& a, const std::string& b) {
  size_t end = std::ranges::mismatch(a, b).in1 - a.begin();
  while (!is_word_boundary(a, end) || !is_word_boundary(b, end)) --end;
  return a.substr(0, end > 0 && a[end - 1] == ' ' ? end - 1 : end);
}

PairText from_strings(const Json& prompt, const std::string& chosen, const std::string& rejected) {
  if (prompt.is_null()) return {shared_words(chosen, rejected), {chosen, rejected}};
  const auto text = prompt.get<std::string>();
  return {text, {text + chosen, text + rejected}};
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

PairText from_conversations(const Json& row, const ChatTemplate& chat_template) {
  std::array sides{as_messages(row["chosen"], "assistant"), as_messages(row["rejected"], "assistant")};
  const Json& given = column(row, "prompt");
  Json prompt = Json::array();
  // Many data sets repeat the question as a string beside two whole conversations, which then say it all.
  if (given.is_array() || (given.is_string() && sides[0][0]["role"] == "assistant")) {
    prompt = as_messages(given, "user");
    for (Json& side : sides) {
      const bool repeats_prompt = side.size() > prompt.size() && shared_turns(side, prompt) == prompt.size();
      if (!repeats_prompt) side.insert(side.begin(), prompt.begin(), prompt.end());
    }
  } else {
    const size_t turns = std::min({shared_turns(sides[0], sides[1]), sides[0].size() - 1, sides[1].size() - 1});
    if (turns == 0) throw InputError("\"chosen\" and \"rejected\" do not begin with the same message, as a prompt");
    prompt.insert(prompt.end(), sides[0].begin(), sides[0].begin() + static_cast<int64_t>(turns));
  }
  const Json variables = template_variables(row);
  for (const Json& side : sides) check_roles_are_rendered(side, chat_template, variables);
  return {chat_template.render(prompt, prompt.back()["role"] != "assistant", variables),
          {chat_template.render(sides[0], false, variables), chat_template.render(sides[1], false, variables)},
          true};
}

}  // namespace

void check_conversation(const Json& messages, const std::string& name) {
  if (messages.empty()) throw InputError("\"{}\" has no messages", name);
  for (size_t i = 0; i < messages.size(); ++i) {
    const Json& message = messages[i];
    if (!message.is_object() || !column(message, "role").is_string()) {
      throw InputError("message {} of \"{}\" has no \"role\"", i + 1, name);
    }
    if (column(message, "content").is_null() && column(message, "tool_calls").is_null()) {
      throw InputError("message {} of \"{}\" has no \"content\"", i + 1, name);
    }
  }
}

PairText pair_text(const Json& row, const ChatTemplate* chat_template) {
  check_column(row, "chosen");
  check_column(row, "rejected");
  const Json& prompt = column(row, "prompt");
  if (!prompt.is_null()) check_column(row, "prompt");
  if (row["chosen"].is_string() != row["rejected"].is_string()) {
    throw InputError("one of \"chosen\" and \"rejected\" is a string and the other a list of messages");
  }
  if (row["chosen"].is_string() && !prompt.is_array()) return from_strings(prompt, row["chosen"], row["rejected"]);
  if (chat_template == nullptr) {
    throw InputError("the row is a conversation, but the model has no chat template (give one with chat_template)");
  }
  return from_conversations(row, *chat_template);
}

}  // namespace preftune
