#include "app/tokenize_command.h"

#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/output.h"
#include "data/files/json_lines.h"
#include "data/named_templates.h"
#include "load/encoder_setup.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace preftune::app {
namespace {

using Json = nlohmann::ordered_json;

Json answer_text(const Json& question, const text::Tokenizer& tokenizer) {
  if (!question["text"].is_string() || question.size() > 1) {
    throw InputError("\"text\" must be a string, and the line's only key");
  }
  const std::vector<int32_t> ids = tokenizer.encode(question["text"].get_ref<const std::string&>(), true);
  return {{"ids", ids}, {"decoded", tokenizer.decode(ids, false)}};
}

// The line's other keys, such as "tools", are variables for the template.
Json answer_conversation(Json& question, const text::Tokenizer& tokenizer, const text::ChatTemplate& chat_template) {
  const Json prompt = question.value("add_generation_prompt", Json(false));
  if (!prompt.is_boolean()) throw InputError("\"add_generation_prompt\" must be true or false");
  const Json messages = std::move(question["messages"]);
  question.erase("messages");
  question.erase("add_generation_prompt");
  const std::string text = chat_template.render(messages, prompt.get<bool>(), question);
  return {{"text", text}, {"ids", tokenizer.encode(text, false)}};
}

Json answer(const std::string& line, const text::Tokenizer& tokenizer,
            const std::optional<text::ChatTemplate>& chat_template) {
  try {
    Json question = data::parse_json_line(line);
    if (question.contains("text")) return answer_text(question, tokenizer);
    if (!question.contains("messages")) throw InputError("expected an object with \"text\" or \"messages\"");
    if (!chat_template) throw InputError("this tokenizer has no chat template. Give one with --chat_template.");
    return answer_conversation(question, tokenizer, *chat_template);
  } catch (const InputError& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace

void run_tokenize(const std::filesystem::path& tokenizer_folder, const std::string& template_value) {
  const text::Tokenizer tokenizer = load::tokenizer_as_trained(tokenizer_folder);
  const data::TemplateChoice choice = data::choose_template(template_value);
  std::optional<text::ChatTemplate> chat_template;
  if (choice.is_fallback) chat_template = text::ChatTemplate::from_folder(tokenizer_folder, tokenizer);
  if (!chat_template && !choice.origin.empty()) chat_template.emplace(choice.source, choice.origin, tokenizer);
  for (std::string line; std::getline(std::cin, line);) {
    // A message may quote invalid bytes.
    print_result(answer(line, tokenizer, chat_template).dump(-1, ' ', false, Json::error_handler_t::replace));
  }
}

}  // namespace preftune::app
