// Records that hold a dialogue: ShareGPT's lists of messages, and Anthropic's transcripts.
#include <algorithm>

#include "base/ascii.h"
#include "data/cells.h"
#include "data/columns.h"
#include "data/forms/form.h"
#include "data/forms/messages.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kHuman = "\n\nHuman:";
constexpr std::string_view kAssistant = "\n\nAssistant:";

// Where a speaker comes twice running, the second label is something that was said.
Json turns_of(std::string_view transcript) {
  Json turns = Json::array();
  std::string_view rest = trimmed(transcript).substr(trimmed(kHuman).size());
  for (bool human = true;; human = !human) {
    const std::string_view next = human ? kAssistant : kHuman;
    const size_t end = rest.find(next);
    turns.push_back(message(human ? "user" : "assistant", trimmed(rest.substr(0, end))));
    if (end == std::string_view::npos) return turns;
    rest.remove_prefix(end + next.size());
  }
}

// The completion is a whole transcript. All but its last answer becomes the prompt.
void divide_transcript(Json& record, bool as_messages) {
  const auto whole = column(record, "completion").get<std::string>();
  if (as_messages) {
    Json turns = turns_of(whole);
    *find_column(record, "completion") = take_last_turn(turns);
    record["prompt"] = std::move(turns);
  } else {
    const size_t answer = whole.rfind(kAssistant) + kAssistant.size();
    *find_column(record, "completion") = whole.substr(answer);
    record["prompt"] = whole.substr(0, answer);
  }
}

}  // namespace

bool is_transcript(const Json& value) {
  if (!value.is_string()) return false;
  const auto& text = value.get_ref<const std::string&>();
  return trimmed(text).starts_with(trimmed(kHuman)) && text.find(kAssistant) != std::string::npos;
}

void transcript_to_turns(Json& text) {
  if (!is_transcript(text)) return;
  text = turns_of(text.get<std::string>());
  if (text.back() == message("assistant", "")) take_last_turn(text);
}

std::optional<Adapted> adapt_history(Json& record, const FormTarget& target) {
  const Json& chosen = column(record, "chosen");
  const bool answered = chosen.is_string() || opens_with(chosen, "assistant");
  if (has_column(record, "prompt") || (!answered && !chosen.is_null())) return std::nullopt;
  const std::string_view name = history_column(record);
  if (name.empty() || (name == "messages" && !answered)) return std::nullopt;
  if (answered) {
    Json asked = column(record, name);
    if (ends_with_answer(asked)) take_last_turn(asked);
    if (answers_hold(record, asked)) return std::nullopt;
  }
  Json turns = with_system(column(record, "system"), text_column(record, name), target);
  if (answered && ends_with_answer(turns) &&
      column(turns.back(), "content") == (chosen.is_string() ? chosen : column(chosen[0], "content"))) {
    take_last_turn(turns);
  }
  record[answered ? "prompt" : "messages"] = std::move(turns);
  return one_record(answered ? "conversations with a pair of answers" : "conversations", record);
}

std::optional<Adapted> adapt_transcripts(Json& record, const FormTarget& target) {
  if (has_column(record, "prompt") || !is_transcript(column(record, "chosen")) ||
      !is_transcript(column(record, "rejected"))) {
    return std::nullopt;
  }
  const auto chosen = column(record, "chosen").get<std::string>();
  const auto rejected = column(record, "rejected").get<std::string>();
  const bool completes = target.shape == RowShape::kCompletion && has_column(record, "completion");
  if (completes && is_transcript(column(record, "completion"))) {
    divide_transcript(record, target.as_messages);
  } else if (target.as_messages) {
    record["chosen"] = turns_of(chosen);
    record["rejected"] = turns_of(rejected);
  } else if (target.shape == RowShape::kPrompt || completes) {
    const std::string shared(chosen.begin(), std::ranges::mismatch(chosen, rejected).in1);
    const size_t last = shared.rfind(kAssistant);
    if (last != std::string::npos) record["prompt"] = shared.substr(0, last + kAssistant.size());
  }
  Adapted adapted = one_record("Anthropic HH transcripts", record);
  if (target.has_template && !target.as_messages) adapted.remarks.insert(Remark::kPlainTranscript);
  return adapted;
}

}  // namespace preftune::data
