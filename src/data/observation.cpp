#include "data/observation.h"

#include <algorithm>
#include <optional>

#include "base/error.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kTurnMarker = "TheEndOfTheModelsTurn";

std::string marker_of(size_t index) { return fmt::format("TheContentOfMessage{}Ends", index); }

// What the stand-in says. Templates differ in how many calls they take, and some show none.
enum class StandIn : uint8_t { kAllCalls, kOneCall, kText };

// A question, the stand-in, and the messages. Some templates look up the call that a result answers.
Conversation after_stand_in(Conversation messages, StandIn form, bool keeps_ids) {
  Turn turn{.role = "assistant"};
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].role != "tool") continue;
    Json& fields = messages[i].fields;
    if (!fields["name"].is_string()) fields["name"] = "tool";
    // Mistral's templates insist on nine letters and digits.
    if (!keeps_ids || !fields["tool_call_id"].is_string()) fields["tool_call_id"] = fmt::format("call{:05}", i);
    if (form == StandIn::kAllCalls || (form == StandIn::kOneCall && turn.calls.empty()))
      turn.calls.push_back({fields["name"].get<std::string>(), {{"key", ""}}, {{"id", fields["tool_call_id"]}}});
  }
  if (turn.calls.empty()) {
    turn.text = kTurnMarker;
  } else {
    turn.calls.back().arguments["key"] = kTurnMarker;
  }
  messages.insert(messages.begin(), {{.role = "user", .text = "A question"}, turn});
  return messages;
}

// Empty if the template does not show the stand-in.
std::optional<std::string> after_marker(const ChatFormat& format, const Conversation& turns, const Json& variables) {
  const std::string text = format.render(turns, /*add_generation_prompt=*/true, variables);
  const size_t at = text.find(kTurnMarker);
  return at == std::string::npos ? std::nullopt : std::optional(text.substr(at + kTurnMarker.size()));
}

// The closing is sought with markers in place of the messages' own texts, which could hold one too.
std::string text_after(const ChatFormat& format, const Conversation& turns, const Json& variables,
                       std::string_view end_token) {
  constexpr size_t kFirstMessage = 2;
  const Turn& stand_in = turns[kFirstMessage - 1];
  Conversation marked = turns;
  for (size_t i = kFirstMessage; i < turns.size(); ++i) marked[i].text = marker_of(i);
  const std::optional<std::string> frame = after_marker(format, marked, variables);
  const std::optional<std::string> text = after_marker(format, turns, variables);
  if (!frame || !text) throw InputError("the chat template leaves out the model's earlier turn");
  for (size_t i = kFirstMessage; i < turns.size(); ++i) {
    if (frame->find(marker_of(i)) == std::string::npos)
      throw InputError("the chat template leaves out a message whose role is \"{}\"", turns[i].role);
  }
  const std::optional<Range> closing = format.first_closing_in(frame->substr(0, frame->find(marker_of(kFirstMessage))));
  if (!closing) {
    if (!stand_in.calls.empty()) throw InputError("the chat template does not close a tool call");
    return *text;
  }
  // Any end token of the model's stands for the one that closes answers. But one that leads into a tool's result, or
  // into the next turn, is needed itself.
  const std::string_view token = std::string_view(*frame).substr(closing->begin, closing->size());
  const bool only_closes = format.closes_answers() && (stand_in.calls.empty() || token == format.closing_for({}));
  const bool is_closed = end_token == token || (!end_token.empty() && only_closes);
  return text->substr(std::min<size_t>(is_closed ? closing->end : closing->begin, text->size()));
}

}  // namespace

std::string observation_text(const ChatFormat& format, const Conversation& messages, const Json& variables,
                             std::string_view end_token) {
  // A call's id may be the model's own invention, and must not be able to end the job.
  for (const StandIn form : {StandIn::kAllCalls, StandIn::kOneCall}) {
    for (const bool keeps_ids : {true, false}) {
      try {
        return text_after(format, after_stand_in(messages, form, keeps_ids), variables, end_token);
      } catch (const InputError&) {
        continue;
      }
    }
  }
  return text_after(format, after_stand_in(messages, StandIn::kText, false), variables, end_token);
}

}  // namespace preftune::data
