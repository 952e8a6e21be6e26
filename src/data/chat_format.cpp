#include "data/chat_format.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kProbe = "TheTextOfTheProbe";
constexpr const char* kQuestion = "TheQuestionOfTheProbe";
constexpr const char* kCallId = "a1b2c3d4e";  // Mistral's templates insist on nine letters and digits.

bool holds(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

Turn question() { return {.role = "user", .text = kQuestion}; }
Turn answer(const char* text) { return {.role = "assistant", .text = text}; }

Turn call(const char* text, const char* argument) {
  return {.role = "assistant", .text = text, .calls = {{"probe", {{"key", argument}}, {{"id", kCallId}}}}};
}

Json probe_tools() {
  return Json::parse(R"({"tools": [{"type": "function", "function": {"name": "probe", "description": "A probe.",
      "parameters": {"type": "object", "required": ["key"],
                     "properties": {"key": {"type": "string", "description": "A key."}}}}}]})");
}

// The special tokens from kProbe to the next question, or else to the end.
std::vector<std::string> specials_after_probe(std::string_view text, const text::Tokenizer& tokenizer) {
  std::vector<std::string> found;
  const size_t at = text.rfind(kProbe);
  if (at == std::string_view::npos) return found;
  for (const int32_t& token : tokenizer.encode(text.substr(at, text.find(kQuestion, at) - at), false)) {
    if (tokenizer.is_special(token)) found.emplace_back(trimmed(tokenizer.decode({&token, 1}, false)));
  }
  return found;
}

// The last before it. Empty if there is none.
std::string special_before_probe(std::string_view text, const text::Tokenizer& tokenizer) {
  std::string found;
  for (const int32_t& token : tokenizer.encode(text.substr(0, text.rfind(kProbe)), false)) {
    if (tokenizer.is_special(token)) found = trimmed(tokenizer.decode({&token, 1}, false));
  }
  return found;
}

}  // namespace

ChatFormat::ChatFormat(text::ChatTemplate chat_template, const text::Tokenizer& tokenizer, const std::string& end_token)
    : template_(std::move(chat_template)) {
  const std::string sources = template_.all_sources();
  for (const char* field : {"reasoning_content", "thinking", "reasoning"}) {
    if (holds(sources, field)) reasoning_fields_.emplace_back(field);
  }
  for (const ReasoningTags& tags : kReasoningTags) {
    if (reasoning_tags_ == nullptr && (holds(sources, tags.begin) || holds(sources, tags.end))) reasoning_tags_ = &tags;
  }
  const auto shows = [&](const Conversation& turns) { return holds(try_render(turns, nullptr), kProbe); };
  if (!shows({question(), answer(kProbe)})) {
    spelling_.text_in_parts = true;
    spelling_.text_in_parts = shows({question(), answer(kProbe)});
  }
  takes_system_ = shows({{.role = "system", .text = kProbe}, question(), answer("An answer")});
  probe_calls();
  probe_closings(tokenizer, end_token);
}

std::string ChatFormat::try_render(const Conversation& turns, const Json& variables) const {
  try {
    return render(turns, false, variables);
  } catch (const InputError&) {
    return "";
  }
}

// Takes the first spelling under which the arguments show, and not as Python prints a mapping.
void ChatFormat::probe_calls() {
  const Json tools = probe_tools();
  shows_tools_ = holds(try_render({question(), answer(kProbe)}, tools), "A probe.");
  for (unsigned choice = 0; choice < 8 && !shows_calls_; ++choice) {
    spelling_.arguments_as_text = (choice & 1U) != 0;
    spelling_.null_beside_calls = (choice & 2U) != 0;
    spelling_.flat_calls = (choice & 4U) != 0;
    const std::string text = try_render({question(), call("", kProbe)}, tools);
    shows_calls_ = holds(text, kProbe) && !holds(text, fmt::format("{{'key': '{}'}}", kProbe));
  }
  if (!shows_calls_) spelling_ = {spelling_.text_in_parts, false, false, !holds(template_.all_sources(), "function")};
  shows_text_beside_calls_ = holds(try_render({question(), call(kProbe, "value")}, tools), kProbe);
}

// A template may close the last turn otherwise than earlier ones, or only by opening the next.
void ChatFormat::probe_closings(const text::Tokenizer& tokenizer, const std::string& end_token) {
  const Json tools = probe_tools();
  const auto after = [&](const Conversation& turns, const Json& variables) {
    return specials_after_probe(try_render(turns, variables), tokenizer);
  };
  const Turn result{.role = "tool", .text = kQuestion, .fields = {{"tool_call_id", kCallId}, {"name", "probe"}}};
  const auto last = after({question(), answer(kProbe)}, nullptr);
  auto earlier = after({question(), answer(kProbe), question()}, nullptr);
  const auto last_call = after({question(), call("", kProbe)}, tools);
  const auto earlier_call = after({question(), call("", kProbe), result}, tools);

  // A token that opens the assistant's turn too, or the whole text, closes nothing.
  if (!earlier.empty() &&
      (earlier.front() == special_before_probe(try_render({question(), answer(kProbe)}, nullptr), tokenizer) ||
       tokenizer.id_of(earlier.front()) == tokenizer.bos_id())) {
    earlier.clear();
  }

  closes_answers_ = !last.empty();
  after_answer_ = !last.empty() ? last.front() : !earlier.empty() ? earlier.front() : end_token;
  if (!last.empty()) {
    after_call_ = last_call.empty() ? after_answer_ : last_call.back();
  } else {
    after_call_ =
        !earlier.empty() && earlier_call.size() > last_call.size() ? earlier_call[last_call.size()] : after_answer_;
  }
  closings_ = {after_answer_, after_call_, end_token};
  if (!earlier.empty()) closings_.push_back(earlier.front());
  std::erase(closings_, "");
}

Json ChatFormat::spell(const Turn& turn) const {
  Json message = Json::object();
  message["role"] = turn.role;
  if (spelling_.null_beside_calls && !turn.calls.empty() && turn.text.empty()) {
    message["content"] = nullptr;
  } else if (spelling_.text_in_parts) {
    message["content"] = Json::array({Json{{"type", "text"}, {"text", turn.text}}});
  } else {
    message["content"] = turn.text;
  }
  if (!turn.reasoning.empty()) {
    for (const std::string& field : reasoning_fields_) message[field] = turn.reasoning;
  }
  for (const ToolCall& call : turn.calls) {
    const Json function{{"name", call.name},
                        {"arguments", spelling_.arguments_as_text ? Json(json_text(call.arguments)) : call.arguments}};
    Json spelt = call.fields;
    spelt.update(spelling_.flat_calls ? function : Json{{"type", "function"}, {"function", function}});
    message["tool_calls"].push_back(std::move(spelt));
  }
  if (turn.fields.is_object()) message.update(turn.fields);
  return message;
}

std::string ChatFormat::render(const Conversation& turns, bool add_generation_prompt, const Json& variables,
                               std::vector<Range>* generated) const {
  Json messages = Json::array();
  for (const Turn& turn : turns) messages.push_back(spell(turn));
  return template_.render(messages, add_generation_prompt, variables, generated);
}

std::optional<Range> ChatFormat::closing_in(std::string_view text) const {
  std::optional<Range> found;
  for (const std::string& closing : closings_) {
    const auto at = static_cast<int64_t>(text.rfind(closing));
    if (at >= 0 && (!found || at > found->begin)) found = Range{at, at + std::ssize(closing)};
  }
  while (found) {
    const std::string_view before = text.substr(0, text.substr(0, found->begin).find_last_not_of(" \n") + 1);
    const auto other = std::ranges::find_if(closings_, [&](const std::string& one) { return before.ends_with(one); });
    if (other == closings_.end()) break;
    found = Range{std::ssize(before) - std::ssize(*other), std::ssize(before)};
  }
  return found;
}

std::optional<Range> ChatFormat::first_closing_in(std::string_view text) const {
  std::optional<Range> found;
  for (const std::string& closing : closings_) {
    const auto at = static_cast<int64_t>(text.find(closing));
    if (at >= 0 && (!found || at < found->begin)) found = Range{at, at + std::ssize(closing)};
  }
  return found;
}

}  // namespace preftune::data
