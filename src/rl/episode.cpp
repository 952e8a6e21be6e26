#include "rl/episode.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/ascii.h"
#include "base/error.h"
#include "data/columns.h"
#include "data/cutting.h"
#include "data/dialogue.h"
#include "data/files/json_lines.h"
#include "data/observation.h"
#include "generate/completion_text.h"
#include "rl/json_line.h"

namespace preftune::rl {
namespace {

using Json = nlohmann::ordered_json;

// Null if it is absent.
Json field(const Json& answer, const char* name, bool (Json::*is_right)() const noexcept, const char* kind) {
  Json value = answer.value(name, Json());
  if (value.is_null() || (value.*is_right)()) return value;
  throw InputError("gave {} as its \"{}\", where {} is needed", data::describe_value(value), name, kind);
}

Json messages_in(const Json& answer, const char* name) {
  Json messages = field(answer, name, &Json::is_array, "a list of messages");
  if (messages.is_null()) return Json::array();
  for (const Json& message : messages) {
    if (!message.is_object() || !message.value("role", Json()).is_string())
      throw InputError("gave a message in its \"{}\" that is not an object with a \"role\"", name);
  }
  try {
    data::read_conversation(messages);
  } catch (const InputError& failure) {
    throw InputError("gave \"{}\" that cannot be read: {}", name, failure.what());
  }
  return messages;
}

int64_t count_in(const Json& answer, const char* name) {
  const Json count = field(answer, name, &Json::is_number_unsigned, "a count");
  return count.is_null() ? 0 : count.get<uint32_t>();
}

std::string plain_text(const Json& messages) {
  std::string text;
  for (const data::Turn& turn : data::read_conversation(messages)) text += turn.text;
  return text;
}

// The row as the answer to its reset leaves it.
Json opened_row(Json row, const Json& answer) {
  Json& prompt = row["prompt"];
  if (const Json other = answer.value("prompt", Json()); !other.is_null())
    prompt = other.is_string() ? other : messages_in(answer, "prompt");
  const Json messages = messages_in(answer, "messages");
  const Json tools = field(answer, "tools", &Json::is_array, "a list");
  if (prompt.is_array()) {
    prompt.insert(prompt.end(), messages.begin(), messages.end());
  } else if (tools.empty()) {
    prompt = prompt.get<std::string>() + plain_text(messages);
  } else {
    throw InputError("has tools, which only a chat template can show. Give the prompts as lists of messages");
  }
  if (!tools.empty()) row["tools"] = tools;
  return row;
}

data::RowText text_of(const Json& row, const data::RowEncoder& encoder) {
  try {
    return data::RowRenderer(row, encoder.chat_format()).prompt();
  } catch (const InputError& failure) {
    throw InputError("gave a prompt that cannot be rendered: {}", failure.what());
  }
}

// A tokenizer may put a space at the start of a text, so this one is encoded after a special token.
data::Tokens encode_midway(const data::RowEncoder& encoder, const std::string& text) {
  const text::Tokenizer& tokenizer = encoder.tokenizer();
  if (const std::optional<int32_t> anchor = tokenizer.eos_id()) {
    data::Tokens tokens = encoder.encode_rendered(std::string(tokenizer.token_of(*anchor).value()) + text);
    if (!tokens.empty() && tokens.front() == *anchor) return {tokens.begin() + 1, tokens.end()};
  }
  return encoder.encode_rendered(text);
}

// A cut takes from the longest message, which may be the environment's.
void check_survives_cut(const Json& answer, const std::string& kept) {
  bool survives = !answer.contains("prompt");
  for (const data::Turn& turn : data::read_conversation(messages_in(answer, "messages")))
    survives &= kept.find(trimmed(turn.text)) != std::string::npos;
  if (!survives)
    throw InputError(
        "added text to a prompt that max_prompt_length truncates, and would lose some. Raise or remove that");
}

}  // namespace

struct Episode::Opening {
  const data::Example* row;
  Json answer;  // Without its id.
  Json prompt;
  std::shared_ptr<const data::Dialogue> dialogue;  // Null if the prompt is a string.
  data::Tokens tokens;
};

struct Episode::Record {
  Json messages = Json::array();  // After the prompt.
  data::EpisodeLog log;           // Without its JSON.
};

Episode::Episode(const EpisodeSettings& settings, const data::Example& row, int64_t id, int64_t most_tokens)
    : settings_(settings), row_(row), id_(id), most_tokens_(most_tokens), record_(std::make_shared<Record>()) {}

std::string Episode::reset_request(int64_t seed) const {
  return json_line({{"id", id_}, {"type", "reset"}, {"seed", seed}, {"row", Json::parse(row_.columns)}});
}

void Episode::read_reset(const std::string& answer, const Episode* earlier) { opening_ = open(answer, earlier); }

// max_prompt_length bounds the row's own part of the prompt, and max_reset_length the rest.
std::shared_ptr<const Episode::Opening> Episode::open(const std::string& answer, const Episode* earlier) const {
  Json given = data::parse_json_line(answer);
  given.erase("id");
  if (earlier != nullptr && earlier->opening_->row == &row_ && earlier->opening_->answer == given)
    return earlier->opening_;
  const data::RowEncoder& encoder = *settings_.encoder;
  const Json own = Json::parse(row_.columns);
  Json row = opened_row(own, given);
  const data::RowText text = text_of(row, encoder);
  Opening opening{&row_, given, row["prompt"], text.dialogue, row_.prompt};
  if (row == own) return std::make_shared<const Opening>(std::move(opening));

  data::Example example = encoder.encode_row(text);
  const int64_t uncut = std::ssize(encoder.encode_row(text_of(own, encoder)).prompt);
  const int64_t added = std::ssize(example.prompt) - uncut;
  if (added > settings_.environment.max_reset_length) {
    throw InputError("added {} tokens to a prompt, and max_reset_length allows {}. Raise that", added,
                     settings_.environment.max_reset_length);
  }
  if (std::ssize(row_.prompt) < uncut) {
    data::LengthLimits limits = settings_.limits;
    limits.prompt = std::ssize(row_.prompt) + std::max<int64_t>(0, added);
    limits.row = std::max(limits.row, limits.prompt + 1);
    data::cut_to_fit(example, text, encoder, limits, /*for_reward=*/false);
    check_survives_cut(given, encoder.tokenizer().decode(example.prompt, false));
  }
  opening.tokens = std::move(example.prompt);
  if (!given.value("tools", Json()).empty() && row.erase("tools") > 0 && text_of(row, encoder).prompt == text.prompt)
    throw InputError("has tools, but the chat template does not show them. Give a chat_template that does");
  return std::make_shared<const Opening>(std::move(opening));
}

const data::Tokens& Episode::prompt() const { return opening_->tokens; }

bool Episode::is_last_turn() const { return record_->log.turns == settings_.environment.max_turns; }

std::string Episode::step_request(const generate::Response& response) {
  constexpr int64_t kContext = 16;  // Tokens before the turn, which may have opened its reasoning.
  const text::Tokenizer& tokenizer = settings_.encoder->tokenizer();
  const auto begin = response.tokens.begin() + turn_begin_;
  const data::Tokens turn(begin, response.tokens.end());
  const data::Tokens before =
      turn_begin_ == 0 ? data::Tokens(prompt().end() - std::min(kContext, std::ssize(prompt())), prompt().end())
                       : data::Tokens(begin - std::min(kContext, turn_begin_), begin);
  std::string raw = tokenizer.decode(turn, false);
  const std::string context = tokenizer.decode(before, false);
  for (const data::ReasoningTags& tags : data::kReasoningTags) {
    if (trimmed(context).ends_with(tags.begin)) raw.insert(0, context.substr(context.rfind(tags.begin)));
  }
  data::EpisodeLog& log = record_->log;
  ++log.turns;
  log.answer = generate::completion_text(tokenizer, before, turn);
  record_->messages.push_back({{"role", "assistant"}, {"content", log.answer}});
  return json_line({{"id", id_},
                    {"type", "step"},
                    {"completion", log.answer},
                    {"completion_ids", turn},
                    {"truncated", !response.ended},
                    {"raw_completion", raw},
                    {"last_turn", is_last_turn()}});
}

std::optional<data::Tokens> Episode::read_step(const std::string& answer, const generate::Response& response) {
  const Json given = data::parse_json_line(answer);
  const Json messages = messages_in(given, "messages");
  const Json reward = field(given, "reward", &Json::is_number, "a number");
  const bool is_done = field(given, "done", &Json::is_boolean, "true or false") == true;
  data::EpisodeLog& log = record_->log;
  log.reward += reward.is_null() ? 0 : reward.get<double>();
  if (!(std::abs(log.reward) <= std::numeric_limits<float>::max()))
    throw InputError("gave the reward {}, which is too large", reward.dump());
  log.tool_calls += count_in(given, "tool_calls");
  log.failed_tool_calls += count_in(given, "failed_tool_calls");
  if (Json turn = field(given, "assistant", &Json::is_object, "a message"); !turn.is_null()) {
    turn["role"] = "assistant";
    record_->messages.back() = messages_in({{"assistant", Json::array({turn})}}, "assistant").front();
  }
  const auto keep_messages = [&] {
    record_->messages.insert(record_->messages.end(), messages.begin(), messages.end());
  };
  if (is_done || is_last_turn()) {
    keep_messages();
    return std::nullopt;
  }
  if (!response.ended) return std::nullopt;

  const data::RowEncoder& encoder = *settings_.encoder;
  const int32_t last = response.tokens.back();
  const std::string special(encoder.tokenizer().is_special(last) ? encoder.tokenizer().token_of(last).value() : "");
  data::Tokens tokens;
  try {
    const std::string text = opening_->dialogue
                                 ? data::observation_text(*encoder.chat_format(), data::read_conversation(messages),
                                                          opening_->dialogue->variables, special)
                                 : plain_text(messages);
    tokens = encode_midway(encoder, text);
  } catch (const InputError& failure) {
    throw InputError("gave messages that cannot follow the model's turn: {}. Change them, or the chat_template",
                     failure.what());
  }
  // As in TRL, an observation that leaves no room for a turn is left out.
  turn_begin_ = std::ssize(response.tokens) + std::ssize(tokens);
  if (turn_begin_ >= most_tokens_) return std::nullopt;
  keep_messages();
  return tokens;
}

data::EpisodeLog Episode::log() const {
  data::EpisodeLog log = record_->log;
  log.prompt = json_line(opening_ ? opening_->prompt : Json::parse(row_.columns)["prompt"]);
  log.messages = json_line(record_->messages);
  return log;
}

std::string Episode::describe() const {
  constexpr size_t kShownAtEachEnd = 20;
  const Json messages = data::transcript_of(log());
  std::string text = fmt::format("\n  The episode, with id {}, of row {}:", id_, row_.line);
  for (size_t i = 0; i < messages.size(); ++i) {
    if (i < kShownAtEachEnd || i + kShownAtEachEnd >= messages.size()) {
      text += fmt::format("\n    {:.2000}", messages[i].dump(-1, ' ', false, Json::error_handler_t::replace));
    } else if (i == kShownAtEachEnd) {
      text += "\n    [...]";
    }
  }
  return text;
}

}  // namespace preftune::rl
