#include "data/transcript.h"

#include <algorithm>
#include <span>

#include "base/ascii.h"
#include "base/error.h"
#include "data/own_turns.h"
#include "data/turn_contents.h"
#include "data/turn_places.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

int64_t shared_bytes(std::string_view a, std::string_view b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

// Some templates pass over a role that they do not know, without a word.
bool is_shown(const ChatFormat& format, Conversation turns, size_t index, bool is_prompt, const Json& variables) {
  constexpr std::string_view kMarker = "TheContentOfThisMessage";
  turns[index].text = kMarker;
  return format.render(turns, is_prompt, variables).find(kMarker) != std::string::npos;
}

// The first turn that the assistant is given and that `text` lacks.
std::optional<size_t> left_out(const ChatFormat& format, const Conversation& turns, std::string_view text,
                               bool is_prompt, const Json& variables) {
  constexpr size_t kNoAccident = 24;  // Content so long is not in the text by chance, which saves a rendering.
  std::vector<std::string_view> seen{"user", "assistant"};
  const size_t instructions = leading_instructions(turns);
  for (size_t i = 0; i < turns.size(); ++i) {
    const bool is_late_instruction = i >= instructions && turns[i].role == "system";
    const std::string_view role = is_late_instruction ? "a later system" : std::string_view(turns[i].role);
    if (i >= instructions && std::ranges::count(seen, role) > 0) continue;
    seen.push_back(role);
    const std::string_view content = stripped(turns[i].text);
    if (content.empty() || (content.size() >= kNoAccident && text.find(content) != std::string::npos)) continue;
    if (!is_shown(format, turns, i, is_prompt, variables)) return i;
  }
  return std::nullopt;
}

[[noreturn]] void refuse_left_out(const Conversation& turns, size_t index) {
  throw InputError(
      "the chat template leaves out message {}, whose role is \"{}\". Rename the role in dataset_roles, or give a "
      "chat_template that has it",
      index + 1, turns[index].role);
}

// Builds the text anew, from the template's and from the trained turns' own forms.
class Mender {
 public:
  Mender(const ChatFormat& format, const Conversation& turns, const Json& variables, PlacedTurns whole)
      : format_(format), turns_(turns), variables_(variables), whole_(std::move(whole)) {}

  Transcript mend(bool wants_bytes) && {
    for (size_t first = 0, end = 1; first < turns_.size(); first = end++) {
      if (!turns_[first].is_assistant()) continue;
      while (end < turns_.size() && turns_[end].is_assistant()) ++end;
      const std::span<const Turn> run(&turns_[first], end - first);
      if (std::ranges::none_of(run, &Turn::is_trained)) continue;
      const int64_t from = first > leading_instructions(turns_) ? place(first - 1).end : 0;
      const int64_t to = end < turns_.size() ? place(end).begin : std::ssize(whole_.text);
      if (from < copied_ || to < from) refuse_as_not_found(first);
      made_.text.append(whole_.text, copied_, from - copied_);
      copied_ = to;
      add_run(first, run, std::string_view(whole_.text).substr(from, to - from), wants_bytes);
    }
    made_.text.append(whole_.text, copied_);
    return std::move(made_);
  }

 private:
  Range place(size_t index) const {
    const std::optional<Range>& found = whole_.places[index];
    if (!found) refuse_left_out(turns_, index);
    return *found;
  }

  [[noreturn]] static void refuse_as_not_found(size_t index) {
    throw InputError(
        "message {} cannot be told from those around it in the chat template's text. Give a chat_template that ends "
        "each turn with a special token",
        index + 1);
  }

  // `stretch` reaches from the text before these turns of the assistant's to the text after them.
  void add_run(size_t first, std::span<const Turn> run, std::string_view stretch, bool wants_bytes) {
    const OwnTurns own(format_, turns_, first, variables_);
    const int64_t start = std::ssize(made_.text);
    const std::string opening = own.opening(0);
    const int64_t begin = shared_bytes(stretch, opening);
    if (holds_trained(stretch.substr(std::min(begin, own.header_bytes(opening))), run)) {
      made_.text += stretch;
      if (wants_bytes) find_in_place(own, first, run, stretch, begin, start);
      return;
    }
    const std::string produced = own.produced(run.size());
    const std::optional<Range> closing = format_.closing_in(stretch);
    const std::optional<Range> own_closing =
        format_.closing_in(std::string_view(produced).substr(own.header_bytes(opening)));
    const bool is_last = first + run.size() == turns_.size();
    if (is_last) {
      made_.text += produced;
    } else if (closing && closing->begin >= begin) {
      made_.text.append(produced, 0, own_closing ? own.header_bytes(opening) + own_closing->end : produced.size());
      if (!own_closing) made_.text += stretch.substr(closing->begin, closing->size());
    } else {
      refuse_as_not_found(first);
    }
    if (wants_bytes && !std::ranges::all_of(run, &Turn::is_trained)) refuse_as_not_found(first);
    made_.trained.push_back({start + shared_bytes(produced, opening), std::ssize(made_.text)});
    if (!is_last) made_.text += stretch.substr(closing->end);
  }

  static bool holds_trained(std::string_view text, std::span<const Turn> run) {
    TurnSearch search(text);
    return std::ranges::all_of(run, [&](const Turn& turn) { return !turn.is_trained() || search.lacks(turn).empty(); });
  }

  void find_in_place(const OwnTurns& own, size_t first, std::span<const Turn> run, std::string_view stretch,
                     int64_t begin, int64_t start) {
    std::optional<Range> closing = format_.closing_in(stretch);
    if (closing && closing->end <= begin) closing.reset();
    for (size_t i = 0; i < run.size(); ++i) {
      const bool is_last = i + 1 == run.size();
      const std::string alone = own.rendered(i + 1);
      int64_t end = shared_bytes(stretch, alone);
      const bool only_grows = end == std::ssize(alone);
      if (!only_grows && !is_last) {
        // The next turn of the run then takes this one in.
        if (run[i].is_trained() != run[i + 1].is_trained()) refuse_as_not_found(first + i);
        continue;
      }
      if (!only_grows) end = end_of_rewritten(stretch, alone, closing, first + i);
      if (is_last && closing) end = std::max(end, closing->end);
      if (run[i].is_trained()) made_.trained.push_back({start + std::min(begin, end), start + end});
      if (!is_last) begin = std::max(end, shared_bytes(stretch, own.opening(i + 1)));
    }
  }

  // Where the template writes a turn otherwise once another follows, it ends with what both forms have after the text.
  int64_t end_of_rewritten(std::string_view stretch, std::string_view alone, const std::optional<Range>& closing,
                           size_t index) const {
    if (closing) {
      const std::optional<Range> own = format_.closing_in(alone);
      return closing->end + (own ? shared_bytes(stretch.substr(closing->end), alone.substr(own->end)) : 0);
    }
    TurnSearch here(stretch);
    TurnSearch there(alone);
    if (!here.lacks(turns_[index]).empty() || !there.lacks(turns_[index]).empty()) refuse_as_not_found(index);
    return std::ssize(stretch) - std::ssize(here.rest()) + shared_bytes(here.rest(), there.rest());
  }

  const ChatFormat& format_;
  const Conversation& turns_;
  const Json& variables_;
  PlacedTurns whole_;
  int64_t copied_ = 0;
  Transcript made_;
};

// Some templates put the system message into the last turn if that is the user's, and else nowhere.
PlacedTurns through_last_prompt(const ChatFormat& format, const Conversation& turns, const Json& variables,
                                size_t missing) {
  const size_t last = turns.size() - 1;
  if (missing >= leading_instructions(turns) || last <= leading_instructions(turns) || !turns[last].is_assistant()) {
    refuse_left_out(turns, missing);
  }
  const Conversation asked(turns.begin(), turns.end() - 1);
  PlacedTurns placed = place_turns(format, asked, true, variables);
  const std::optional<Range> question = placed.places.back();
  if (!question || left_out(format, asked, placed.text, true, variables)) refuse_left_out(turns, missing);
  placed.text.resize(question->end);
  placed.text += OwnTurns(format, turns, last, variables).rendered(1);
  placed.places.emplace_back();
  return placed;
}

// Whether `text` has each trained turn, and whatever the assistant was given before it.
bool is_complete(std::string_view text, const Conversation& turns) {
  TurnSearch search(text);
  return std::all_of(turns.begin() + static_cast<int64_t>(leading_instructions(turns)), turns.end(),
                     [&](const Turn& turn) {
                       if (turn.is_assistant() && !turn.is_trained()) return true;
                       // A tool's name or a short answer could be anywhere, so those are sought in their own place.
                       const bool is_plain = turn.calls.empty() && turn.reasoning.empty();
                       return is_plain && search.lacks(turn).empty();
                     });
}

// Whether the template's generation blocks hold the trained turns, each with its closing, and no other turn.
bool blocks_suffice(const ChatFormat& format, const Conversation& turns, const Transcript& whole) {
  std::string said;
  for (const Range block : whole.trained) said.append(whole.text, block.begin, block.size());
  TurnSearch search(said);
  const bool have_all = std::ranges::all_of(turns, [&](const Turn& turn) {
    return !turn.is_assistant() || (turn.trained != false && search.lacks(turn).empty());
  });
  return have_all && std::ranges::all_of(whole.trained, [&](Range block) {
           return format.closing_in(std::string_view(whole.text).substr(block.begin, block.size())).has_value();
         });
}

bool is_closed(const ChatFormat& format, std::string_view text) {
  constexpr size_t kLongestEnding = 200;
  const std::string_view ending = text.substr(text.size() - std::min(text.size(), kLongestEnding));
  const std::optional<Range> closing = format.closing_in(ending);
  // Where the template leaves answers open, an answer's own end token may close it, but not that of the turn before.
  return closing && (format.closes_answers() || trimmed(ending.substr(closing->end)).empty());
}

void close_last_turn(const ChatFormat& format, const Turn& last, Transcript& made) {
  if (is_closed(format, made.text)) return;
  const bool ends_trained = !made.trained.empty() && made.trained.back().end == std::ssize(made.text);
  made.text += format.closing_for(last);
  if (ends_trained) made.trained.back().end = std::ssize(made.text);
}

void check_text_beside_calls(const ChatFormat& format, const Conversation& turns) {
  for (size_t i = 0; i < turns.size() && !format.shows_text_beside_calls(); ++i) {
    if (!turns[i].is_trained() || turns[i].calls.empty() || trimmed(turns[i].text).empty()) continue;
    throw InputError(
        "the chat template cannot show both the text and the tool call of message {}. Remove the text, or give a "
        "chat_template that can",
        i + 1);
  }
}

}  // namespace

Transcript transcribe(const ChatFormat& format, const Conversation& turns, const Json& variables,
                      TranscriptNeeds needs) {
  Transcript made;
  made.text = format.render(turns, false, variables, needs.trained_bytes ? &made.trained : nullptr);
  check_text_beside_calls(format, turns);
  if (const std::optional<size_t> missing = left_out(format, turns, made.text, false, variables)) {
    PlacedTurns placed = through_last_prompt(format, turns, variables, *missing);
    made = Mender(format, turns, variables, std::move(placed)).mend(needs.trained_bytes);
  } else if (needs.trained_bytes ? made.trained.empty() || !blocks_suffice(format, turns, made)
                                 : !is_complete(made.text, turns)) {
    PlacedTurns placed = place_turns(format, turns, false, variables);
    if (placed.text != made.text) {
      throw InputError(
          "the chat template rewrites the messages, so that their places in its text cannot be found. Give another "
          "chat_template");
    }
    made = Mender(format, turns, variables, std::move(placed)).mend(needs.trained_bytes);
  }
  if (needs.end_token && turns.back().is_trained()) close_last_turn(format, turns.back(), made);
  return made;
}

std::string transcribe_prompt(const ChatFormat& format, const Conversation& turns, const Json& variables) {
  const bool opens = !turns.back().is_assistant();
  std::string text = format.render(turns, opens, variables);
  if (const std::optional<size_t> missing = left_out(format, turns, text, opens, variables)) {
    refuse_left_out(turns, *missing);
  }
  return text;
}

}  // namespace preftune::data
