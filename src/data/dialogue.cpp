#include "data/dialogue.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"
#include "data/transcript.h"

namespace preftune::data {
namespace {

bool is_marked(const Turn& turn) { return turn.trained && (turn.is_assistant() || !*turn.trained); }

// The bytes of an end token with which the last turn closes itself, though the template closes it with the same.
size_t doubled_end(std::string_view said, std::string_view text) {
  if (!said.ends_with('>') || said.find('<') == std::string_view::npos) return 0;
  const std::string token(said.substr(said.rfind('<')));
  return trimmed(text).ends_with(token + token) && !said.ends_with(token + token) ? token.size() : 0;
}

Conversation joined(const Dialogue& dialogue, const Conversation& answer) {
  Conversation turns = dialogue.prompt;
  if (!dialogue.use.trains_prompt) {
    for (Turn& turn : turns) turn.trained = false;
  }
  for (const Turn& turn : answer) {
    if (!dialogue.use.is_imitated && turn.is_assistant() && !turn.is_trained()) {
      throw InputError(
          "message {} is marked as not to be trained, but it is part of a completion, which this objective takes "
          "whole. Move it into \"prompt\"",
          turns.size() + 1);
    }
    turns.push_back(turn);
  }
  return turns;
}

}  // namespace

RowText render_dialogue(const ChatFormat& format, Dialogue dialogue) {
  RowText text;
  const TextUse& use = dialogue.use;
  if (!dialogue.prompt.empty()) text.prompt = transcribe_prompt(format, dialogue.prompt, dialogue.variables);
  for (const Conversation& answer : dialogue.answers) {
    const bool has_marks = std::ranges::any_of(answer, is_marked) ||
                           (use.trains_prompt && std::ranges::any_of(dialogue.prompt, is_marked));
    const TranscriptNeeds needs{.trained_bytes = use.is_imitated && (use.assistant_only || has_marks),
                                .end_token = !use.is_scored};
    Conversation turns = joined(dialogue, answer);
    Transcript made = transcribe(format, turns, dialogue.variables, needs);
    if (const size_t bytes = doubled_end(turns.back().text, made.text); bytes > 0) {
      turns.back().text.resize(turns.back().text.size() - bytes);
      made = transcribe(format, turns, dialogue.variables, needs);
    }
    text.whole.push_back(std::move(made.text));
    if (needs.trained_bytes) text.trained = std::move(made.trained);
  }
  text.dialogue = std::make_shared<const Dialogue>(std::move(dialogue));
  return text;
}

}  // namespace preftune::data
