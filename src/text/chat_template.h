// Turns a conversation into the text that a model was trained on, as transformers' `apply_chat_template` does.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/range.h"
#include "text/tokenizer.h"

namespace preftune::text {

namespace jinja {
struct Statement;
}

// The const methods may be called from several threads at once.
class ChatTemplate {
 public:
  // `origin` names the source in messages. Throws InputError, with the line, on bad syntax.
  ChatTemplate(std::string source, std::string origin, const Tokenizer& tokenizer);

  // Looks in chat_template.jinja, tokenizer_config.json and chat_template.json, in that order. A template named
  // "tool_use" serves the conversations that have tools.
  static std::optional<ChatTemplate> from_folder(const std::filesystem::path& folder, const Tokenizer& tokenizer);

  const std::string& source() const { return source_; }
  // With that for tools, and the usual variables: all that decides a rendering but the tokenizer.
  std::string all_sources() const;

  // For every rendering that does not give them itself.
  void set_usual_variables(const nlohmann::ordered_json& variables);

  // `variables` is an object of further variables, such as tools. Throws InputError when the template raises or fails.
  // `generated`, unless it is null, receives the bytes of the text that each generation block wrote.
  std::string render(const nlohmann::ordered_json& messages, bool add_generation_prompt) const;
  std::string render(const nlohmann::ordered_json& messages, bool add_generation_prompt,
                     const nlohmann::ordered_json& variables, std::vector<Range>* generated = nullptr) const;

 private:
  std::string source_;
  std::string origin_;
  std::map<std::string, std::string> special_tokens_;
  std::shared_ptr<const std::vector<jinja::Statement>> statements_;
  std::shared_ptr<const ChatTemplate> for_tools_;
  std::shared_ptr<const nlohmann::ordered_json> usual_variables_;
};

}  // namespace preftune::text
