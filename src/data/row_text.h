// Finds the prompt and the answers in a row, whether they are strings or conversations, and whether the prompt has a
// column of its own or is the beginning that all answers share.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/range.h"

namespace preftune::data {

class ChatFormat;
struct Dialogue;

struct RowText {
  std::optional<std::string> prompt;          // Unset for one undivided text.
  std::vector<std::string> whole;             // The prompt joined with each answer.
  std::shared_ptr<const Dialogue> dialogue;   // What a chat template wrote these texts from, special tokens and all.
  std::optional<std::vector<Range>> trained;  // If only some bytes of the first text are.

  bool is_templated() const { return dialogue != nullptr; }
  RowText with_only(size_t answer) const;
};

// What the texts are for.
struct TextUse {
  bool is_imitated = false;     // As by SFT, which can leave turns out of its loss.
  bool assistant_only = false;  // It does so with all but the assistant's.
  bool trains_prompt = false;
  bool is_scored = false;  // By a reward model, which is served the text as its template ends it.
};

// Each a string or a list of messages, as check_text() has found.
using Answers = std::vector<const nlohmann::ordered_json*>;

// The turns that all these conversations begin with, short of the last of any. Throws InputError if there are none.
nlohmann::ordered_json shared_history(const Answers& conversations);

// Its methods throw InputError, which does not name the place.
class RowRenderer {
 public:
  // `row` gives the prompt and the template's variables. `format` is null if the model has no chat template.
  RowRenderer(const nlohmann::ordered_json& row, const ChatFormat* format, TextUse use = {})
      : row_(row), format_(format), use_(use) {}

  // The prompt alone, with the template's opening of an answer.
  RowText prompt() const;
  RowText prompt_with(const Answers& answers) const;
  // The conversation's last turn is the answer.
  RowText last_turn_of(const nlohmann::ordered_json& messages) const;
  RowText undivided(const nlohmann::ordered_json& text) const;
  // With one answer: "prompt" and "completion", or "messages", or "text".
  RowText only_text() const;

 private:
  RowText from_conversations(const nlohmann::ordered_json& given, const Answers& answers) const;
  RowText render(Dialogue dialogue) const;

  const nlohmann::ordered_json& row_;
  const ChatFormat* format_;
  TextUse use_;
};

}  // namespace preftune::data
