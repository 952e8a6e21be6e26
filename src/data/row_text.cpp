#include "data/row_text.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <string_view>

#include "base/error.h"
#include "data/cells.h"
#include "data/columns.h"
#include "data/dialogue.h"

namespace preftune::data {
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

// How many messages both begin with, after those that are skipped. The order of a message's fields does not matter.
size_t shared_turns(const Json& a, const Json& b, size_t skipped_in_a = 0, size_t skipped_in_b = 0) {
  size_t turns = 0;
  const auto same = [](const Json& x, const Json& y) { return x == y || nlohmann::json(x) == nlohmann::json(y); };
  while (turns < std::min(a.size() - skipped_in_a, b.size() - skipped_in_b) &&
         same(a[skipped_in_a + turns], b[skipped_in_b + turns]))
    ++turns;
  return turns;
}

// Columnar formats hold these two as JSON text, or add null fields to them.
Json structure_column(const Json& row, std::string_view name, Json::value_t type) {
  const Json& given = column(row, name);
  if (is_blank(given)) return type;
  Json value = given.is_string() ? structure_in(given) : without_nulls(given);
  if (value.type() == type) return value;
  throw InputError("\"{}\" is not a {}", name, type == Json::value_t::array ? "list" : "mapping");
}

Json template_variables(const Json& row) {
  Json variables = structure_column(row, "chat_template_kwargs", Json::value_t::object);
  Json tools = structure_column(row, "tools", Json::value_t::array);
  for (Json& tool : tools) {
    if (Json spelt = structure_in(tool); spelt.is_object()) tool = std::move(spelt);
  }
  if (!tools.empty()) variables["tools"] = std::move(tools);
  return variables;
}

// What with_system() has put before the first text.
std::string folded_system(const Json& row, const Conversation& prompt) {
  const Json& system = column(row, "system");
  if (prompt.empty() || prompt.front().role != "user" || !system.is_string() || is_blank(system)) return "";
  const std::string opening = system.get<std::string>() + "\n\n";
  return prompt.front().text.starts_with(opening) ? opening : "";
}

}  // namespace

Json shared_history(const Answers& conversations) {
  const Json& first = *conversations.front();
  size_t turns = first.size() - 1;
  for (size_t i = 1; i < conversations.size(); ++i) {
    turns = std::min({turns, shared_turns(first, *conversations[i]), conversations[i]->size() - 1});
  }
  if (turns == 0) throw InputError("the completions do not begin with the same message, as a prompt");
  return Json::array_t(first.begin(), first.begin() + static_cast<int64_t>(turns));
}

RowText RowText::with_only(size_t answer) const {
  RowText one{.prompt = prompt, .whole = {whole[answer]}};
  if (dialogue) {
    one.dialogue = std::make_shared<const Dialogue>(Dialogue{
        dialogue->prompt, {dialogue->answers[answer]}, dialogue->variables, dialogue->use, dialogue->folded_system});
  }
  return one;
}

RowText RowRenderer::render(Dialogue dialogue) const {
  if (format_ == nullptr) {
    throw InputError("the row is a conversation, but the model has no chat template (give one with chat_template)");
  }
  dialogue.variables = template_variables(row_);
  dialogue.use = use_;
  if (!format_->takes_system()) dialogue.folded_system = folded_system(row_, dialogue.prompt);
  return render_dialogue(*format_, std::move(dialogue));
}

RowText RowRenderer::from_conversations(const Json& given, const Answers& answers) const {
  const bool are_replies = answers[0]->is_string() || (*answers[0])[0]["role"] == "assistant";
  // Many data sets repeat the question as a string beside whole conversations, which then say it all.
  const bool has_prompt = given.is_array() || (given.is_string() && are_replies);
  const Json prompt = has_prompt ? as_messages(given, "user") : shared_history(answers);
  Dialogue dialogue{.prompt = read_conversation(prompt)};
  const auto instructions = static_cast<int64_t>(leading_instructions(dialogue.prompt));
  for (const Json* answer : answers) {
    Conversation& turns = dialogue.answers.emplace_back(
        answer->is_array() ? read_conversation(*answer) : read_conversation(as_messages(*answer, "assistant")));
    // A system message may stand in only one of the two.
    const auto own = static_cast<int64_t>(leading_instructions(turns));
    const auto asked = static_cast<size_t>(std::ssize(prompt) - instructions);
    const bool repeats_prompt =
        answer->is_array() && turns.size() > own + asked && shared_turns(*answer, prompt, own, instructions) == asked;
    if (repeats_prompt) {
      if (leading_instructions(dialogue.prompt) == 0)
        dialogue.prompt.insert(dialogue.prompt.begin(), turns.begin(), turns.begin() + own);
      turns.erase(turns.begin(), turns.begin() + own + static_cast<int64_t>(asked));
    }
  }
  return render(std::move(dialogue));
}

RowText RowRenderer::prompt() const {
  const Json& prompt = text_column(row_, "prompt");
  if (prompt.is_string()) return {.prompt = prompt.get<std::string>()};
  return render({.prompt = read_conversation(prompt)});
}

RowText RowRenderer::prompt_with(const Answers& answers) const {
  const Json& prompt = column(row_, "prompt");
  if (!prompt.is_null()) text_column(row_, "prompt");
  const bool strings = answers.front()->is_string();
  if (std::ranges::any_of(answers, [&](const Json* answer) { return answer->is_string() != strings; })) {
    throw InputError("one of the completions is a string and another a list of messages");
  }
  return strings && !prompt.is_array() ? from_strings(prompt, answers) : from_conversations(prompt, answers);
}

RowText RowRenderer::last_turn_of(const Json& messages) const { return from_conversations(nullptr, {&messages}); }

RowText RowRenderer::only_text() const {
  const std::string_view name = whole_text_column(row_, "");
  if (name.empty()) {
    if (!has_column(row_, "prompt") || !has_column(row_, "completion")) {
      throw InputError("\"prompt\" with \"completion\", or \"messages\", or \"text\" is needed ({})",
                       list_columns(row_));
    }
    return prompt_with({&text_column(row_, "completion")});
  }
  const Json& text = text_column(row_, name);
  // As in a pair of conversations, the last turn is the answer, so a long one is cut in the same way.
  return text.is_string() || text.size() == 1 ? undivided(text) : last_turn_of(text);
}

RowText RowRenderer::undivided(const Json& text) const {
  if (text.is_string()) return {.whole = {text.get<std::string>()}};
  return render({.answers = {read_conversation(text)}});
}

}  // namespace preftune::data
