#include "data/cutting.h"

#include <algorithm>
#include <ranges>

#include "data/dialogue.h"
#include "data/token_places.h"
#include "data/turn_places.h"

namespace preftune::data {
namespace {

int64_t longest_answer(const Example& row) {
  int64_t longest = 0;
  for (const Completion& answer : row.completions) longest = std::max(longest, std::ssize(answer));
  return longest;
}

// The most that a prompt could ever keep, and what it keeps beside these answers.
int64_t most_for_prompt(const Example& row, const LengthLimits& limits) {
  return row.completions.empty() ? limits.prompt : limits.row - 1;
}

int64_t room_for_prompt(const Example& row, const LengthLimits& limits) {
  if (row.completions.empty() || limits.truncation == Truncation::kKeepPrompt) return most_for_prompt(row, limits);
  const int64_t longest = limits.answer > 0 ? std::min(longest_answer(row), limits.answer) : longest_answer(row);
  return std::max(limits.row - longest, limits.prompt);
}

Cuts cut_plainly(Example& row, int64_t prompt_room, const LengthLimits& limits) {
  const int64_t kept = std::min(std::ssize(row.prompt), prompt_room);
  const int64_t room = limits.answer > 0 ? std::min(limits.row - kept, limits.answer) : limits.row - kept;
  const Cuts cuts{.prompt = (kept < std::ssize(row.prompt)), .answer = (room < longest_answer(row))};
  if (limits.truncation != Truncation::kKeepStart) row.prompt.erase(row.prompt.begin(), row.prompt.end() - kept);
  row.prompt.resize(kept);
  for (Completion& answer : row.completions) {
    answer.tokens.resize(std::min(std::ssize(answer), room));
    if (!answer.loss_mask.empty()) answer.loss_mask.resize(answer.size());
  }
  return cuts;
}

// For each turn of the prompt, the tokens of `row.prompt` that hold nothing but its text. Empty where there are none.
std::vector<Range> texts_in_prompt(const Example& row, const RowText& text, const RowEncoder& encoder) {
  const Conversation& turns = text.dialogue->prompt;
  const PlacedTurns placed = place_turns(*encoder.chat_format(), turns, !turns.back().is_assistant(),
                                         text.dialogue->variables, text.dialogue->folded_system.size());
  std::vector<Range> found(turns.size());
  if (placed.text != text.prompt) return found;
  const Tokens tokens = encoder.encode_rendered(placed.text);
  const TokenPlaces places(encoder.tokenizer(), placed.text, tokens);
  for (size_t i = 0; i < turns.size(); ++i) {
    const std::optional<Range>& bytes = placed.places[i];
    if (!bytes) continue;
    found[i] = intersect({places.at(bytes->begin).end, places.at(bytes->end).begin}, {0, std::ssize(row.prompt)});
  }
  return found;
}

// Drops the fewest exchanges that make the prompt fit, but never the last. False if there are none to drop.
bool drop_exchanges(RowText& text, const std::vector<Range>& texts, int64_t excess, const RowEncoder& encoder) {
  const Conversation& turns = text.dialogue->prompt;
  const size_t first = leading_instructions(turns);
  size_t kept = first;
  for (size_t i = first + 1; i < turns.size() && (kept == first || texts[kept].begin - texts[first].begin < excess);
       ++i) {
    if (turns[i].role == "user" && turns[i - 1].is_assistant()) kept = i;
  }
  if (kept == first) return false;
  Dialogue shorter = *text.dialogue;
  shorter.prompt.erase(shorter.prompt.begin() + static_cast<int64_t>(first),
                       shorter.prompt.begin() + static_cast<int64_t>(kept));
  shorter.prompt[first].text.insert(0, shorter.folded_system);
  text = render_dialogue(*encoder.chat_format(), std::move(shorter));
  return true;
}

// The longest texts give way, so that a question outlives a long result of a tool's.
void shorten_texts(Tokens& prompt, const std::vector<Range>& texts, int64_t excess, bool keep_start) {
  const auto beyond = [&](int64_t length) {
    int64_t sum = 0;
    for (const Range text : texts) sum += std::max<int64_t>(0, text.size() - length);
    return sum;
  };
  const int64_t length = *std::ranges::partition_point(std::views::iota(int64_t{0}, std::ssize(prompt) + 1),
                                                       [&](int64_t tried) { return beyond(tried) > excess; });
  int64_t rest = excess - beyond(length);
  for (const Range text : texts | std::views::reverse) {
    if (text.size() < length || text.empty()) continue;
    const int64_t lost = text.size() - length + (rest-- > 0 ? 1 : 0);
    const auto from = prompt.begin() + (keep_start ? text.end - lost : text.begin);
    prompt.erase(from, from + lost);
  }
}

// Returns the room that the prompt then has.
std::optional<int64_t> cut_within_frame(Example& row, RowText text, const RowEncoder& encoder,
                                        const LengthLimits& limits) {
  const auto excess = [&] { return std::ssize(row.prompt) - room_for_prompt(row, limits); };
  std::vector<Range> texts = texts_in_prompt(row, text, encoder);
  while (excess() > 0 && drop_exchanges(text, texts, excess(), encoder)) {
    row = encoder.encode_row(text);
    texts = texts_in_prompt(row, text, encoder);
  }
  int64_t frame = std::ssize(row.prompt);
  for (const Range tokens : texts) frame -= tokens.size();
  const int64_t most = most_for_prompt(row, limits);
  if (excess() > 0 && frame >= most) return std::nullopt;
  // Long instructions take their room from the answers, and not all of the question's.
  const int64_t room = std::min(most, std::max(room_for_prompt(row, limits), frame + (limits.prompt + 1) / 2));
  if (std::ssize(row.prompt) > room) {
    shorten_texts(row.prompt, texts, std::ssize(row.prompt) - room, limits.truncation == Truncation::kKeepStart);
  }
  return room;
}

}  // namespace

Cuts cut_to_fit(Example& row, const LengthLimits& limits) {
  return cut_plainly(row, room_for_prompt(row, limits), limits);
}

Cuts cut_to_fit(Example& row, const RowText& text, const RowEncoder& encoder, const LengthLimits& limits,
                bool for_reward) {
  const int64_t uncut = std::ssize(row.prompt);
  std::optional<int64_t> room = room_for_prompt(row, limits);
  if (uncut > *room && limits.truncation == Truncation::kKeepPrompt) {
    room.reset();
  } else if (uncut > *room && text.is_templated()) {
    room = cut_within_frame(row, text, encoder, limits);
  }
  Tokens ends;
  for (const Completion& answer : row.completions) ends.push_back(answer.tokens.back());
  Cuts cuts = cut_plainly(row, room.value_or(room_for_prompt(row, limits)), limits);
  for (size_t i = 0; for_reward && i < ends.size(); ++i) row.completions[i].tokens.back() = ends[i];
  cuts.prompt = std::ssize(row.prompt) < uncut;
  cuts.lacks_room = !room;
  return cuts;
}

}  // namespace preftune::data
