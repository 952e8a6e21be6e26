// A chat template, with what a few probes show of the spelling that it expects and of how it ends a turn.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/range.h"
#include "data/conversation.h"
#include "text/chat_template.h"

namespace preftune::data {

// The const methods may be called from several threads at once.
class ChatFormat {
 public:
  // `end_token` is the text of the model's own, or empty.
  ChatFormat(text::ChatTemplate chat_template, const text::Tokenizer& tokenizer, const std::string& end_token);

  const text::ChatTemplate& chat_template() const { return template_; }
  // False if the template refuses a system message, or leaves it out.
  bool takes_system() const { return takes_system_; }
  // Null if its model writes reasoning between none of kReasoningTags.
  const ReasoningTags* reasoning_tags() const { return reasoning_tags_; }
  // Whether a special token follows the last answer.
  bool closes_answers() const { return closes_answers_; }
  bool shows_tools() const { return shows_tools_; }
  bool shows_calls() const { return shows_calls_; }
  bool shows_text_beside_calls() const { return shows_text_beside_calls_; }

  // As ChatTemplate::render().
  std::string render(const Conversation& turns, bool add_generation_prompt, const nlohmann::ordered_json& variables,
                     std::vector<Range>* generated = nullptr) const;

  // The token that closes the last turn in `text`. Where several follow one another, the first.
  std::optional<Range> closing_in(std::string_view text) const;

  // The first token in `text` that can close a turn.
  std::optional<Range> first_closing_in(std::string_view text) const;

  // What to close this turn with, if the template leaves it open. Empty if the model has no end token.
  const std::string& closing_for(const Turn& turn) const { return turn.calls.empty() ? after_answer_ : after_call_; }

 private:
  struct Spelling {
    bool text_in_parts = false;
    bool arguments_as_text = false;
    bool null_beside_calls = false;  // In place of an empty text.
    bool flat_calls = false;         // The name and arguments are not under "function".
  };

  nlohmann::ordered_json spell(const Turn& turn) const;
  std::string try_render(const Conversation& turns, const nlohmann::ordered_json& variables) const;
  void probe_calls();
  void probe_closings(const text::Tokenizer& tokenizer, const std::string& end_token);

  text::ChatTemplate template_;
  Spelling spelling_;
  std::vector<std::string> reasoning_fields_;
  bool takes_system_ = true;
  const ReasoningTags* reasoning_tags_ = nullptr;
  bool closes_answers_ = false;
  bool shows_tools_ = true;
  bool shows_calls_ = false;
  bool shows_text_beside_calls_ = true;
  std::vector<std::string> closings_;
  std::string after_answer_;
  std::string after_call_;
};

}  // namespace preftune::data
