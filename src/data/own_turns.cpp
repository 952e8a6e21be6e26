#include "data/own_turns.h"

#include <algorithm>

#include "base/ascii.h"
#include "base/error.h"
#include "data/turn_contents.h"
#include "data/turn_places.h"

namespace preftune::data {
namespace {

constexpr std::string_view kMarker = "TheContentOfThisTurn";

std::string_view without_leading_tags(std::string_view text, const ReasoningTags& tags) {
  for (const std::string_view tag : {tags.begin, tags.end}) {
    const size_t at = text.find_first_not_of('\n');
    if (at == std::string_view::npos || !text.substr(at).starts_with(tag)) continue;
    text.remove_prefix(std::min(text.find_first_not_of('\n', at + tag.size()), text.size()));
  }
  return text;
}

}  // namespace

// The context is the instructions and what the turns reply to. Tools' results need their call and its question too.
OwnTurns::OwnTurns(const ChatFormat& format, const Conversation& turns, size_t first,
                   const nlohmann::ordered_json& variables)
    : format_(format), turns_(turns), first_(first), variables_(variables) {
  const size_t instructions = leading_instructions(turns);
  context_.assign(turns.begin(), turns.begin() + static_cast<int64_t>(instructions));
  size_t from = first;
  while (from > instructions && !turns[from - 1].is_assistant()) --from;
  if (from > instructions && turns[from].role != "user") {
    context_.push_back({.role = "user", .text = "A question"});
    --from;
  }
  for (; from < first; ++from) context_.push_back(turns[from]);
}

Conversation OwnTurns::with(size_t count) const {
  Conversation turns = context_;
  for (size_t i = 0; i < count; ++i) turns.push_back(turns_[first_ + i]);
  return turns;
}

std::string OwnTurns::after_context(const Conversation& turns, bool add_generation_prompt) const {
  const PlacedTurns placed = place_turns(format_, turns, add_generation_prompt, variables_);
  const std::optional<Range> before = context_.empty() ? std::nullopt : placed.places[context_.size() - 1];
  return placed.text.substr(before ? before->end : 0);
}

std::string OwnTurns::opening(size_t count) const {
  Conversation turns = with(count);
  if (!turns.empty()) {
    std::string opened = after_context(turns, true);
    if (opened != after_context(turns, false)) return opened;
  }
  // Without a generation prompt, a turn opens with whatever stands before its text, but for a space.
  turns.push_back({.role = "assistant", .text = std::string(kMarker)});
  const std::string marked = after_context(turns, false);
  const std::string before = marked.substr(0, marked.find(kMarker));
  return before.substr(0, before.find_last_not_of(' ') + 1);
}

int64_t OwnTurns::header_bytes(std::string_view opening) const {
  const ReasoningTags* tags = format_.reasoning_tags();
  if (tags == nullptr) return std::ssize(opening);
  for (const std::string_view tag : {tags->end, tags->begin}) {
    const std::string_view bare = opening.substr(0, opening.find_last_not_of('\n') + 1);
    if (bare.ends_with(tag)) opening = bare.substr(0, bare.size() - tag.size());
  }
  return std::ssize(opening);
}

std::string OwnTurns::rendered(size_t count) const { return after_context(with(count), false); }

// The template is given the last turn without its reasoning, which then goes behind the header.
std::string OwnTurns::with_reasoning_put_in(size_t count, const ReasoningTags& tags) const {
  Conversation turns = with(count);
  const Turn given = turns.back();
  const auto [own_thought, answer] = split_reasoning(given.text);
  turns.back().reasoning.clear();
  turns.back().text = answer;
  std::string bare = after_context(turns, false);
  const std::string opened = opening(count - 1);
  const std::string_view header = std::string_view(opened).substr(0, header_bytes(opened));
  if (!bare.starts_with(header)) return bare;

  const std::string_view opened_thought = std::string_view(opened).substr(header.size());
  const bool is_open = trimmed(opened_thought) == tags.begin;
  const std::string tag = is_open ? std::string(opened_thought) : std::string(tags.begin) + "\n";
  std::string thought(own_thought);
  if (!given.reasoning.empty()) {
    thought = fmt::format("{}{}\n{}{}{}", tag, trimmed(given.reasoning), tags.end, tags.gap, own_thought);
  } else if (is_open) {
    thought = tag + std::string(without_leading_tags(own_thought, tags));
  }
  return fmt::format("{}{}{}", header, thought,
                     without_leading_tags(std::string_view(bare).substr(header.size()), tags));
}

std::string OwnTurns::produced(size_t count) const {
  const int64_t header = header_bytes(opening(0));
  std::string lack;
  size_t index = first_;
  const auto is_whole = [&](std::string_view text) {
    TurnSearch search(text.substr(std::min<size_t>(header, text.size())));
    for (index = first_; index < first_ + count; ++index) {
      lack = turns_[index].is_trained() ? search.lacks(turns_[index]) : "";
      if (!lack.empty()) return false;
    }
    return true;
  };
  if (std::string text = rendered(count); is_whole(text)) return text;
  if (const ReasoningTags* tags = format_.reasoning_tags()) {
    if (std::string text = with_reasoning_put_in(count, *tags); is_whole(text)) return text;
  }
  throw InputError(
      "the chat template shows message {} without {}. Remove that, or give a chat_template that shows it{}", index + 1,
      lack, turns_[index].reasoning.empty() ? "" : ", or put the reasoning into \"content\"");
}

}  // namespace preftune::data
