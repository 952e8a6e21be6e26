#include "data/turn_places.h"

#include <fmt/format.h>

#include <charconv>

#include "data/turn_contents.h"

namespace preftune::data {
namespace {

// A marker is this, a number, and a letter. No template escapes, trims or splits at any of them.
constexpr std::string_view kMarker = "Qz7TurnPlace";
constexpr std::string_view kSpaces = " \t\n\r\f\v";

// Templates trim a text, and some look at how it begins and ends. So the markers go inside its outer words.
struct OuterWords {
  std::string first;
  std::string last;  // With the space before it.
};

OuterWords mark(std::string& text, size_t index, size_t skipped) {
  const std::string_view inner = stripped(std::string_view(text).substr(skipped));
  const size_t begin = inner.data() - text.data();
  const size_t end = begin + inner.size();
  const size_t after_first = std::min(text.find_first_of(kSpaces, begin), end);
  const size_t before_last = end == after_first ? end : text.find_last_of(kSpaces, end - 1);
  OuterWords words{text.substr(begin, after_first - begin), text.substr(before_last, end - before_last)};
  text.insert(before_last, fmt::format("{}{}x", kMarker, 2 * index + 1));
  text.insert(after_first, fmt::format("{}{}x", kMarker, 2 * index));
  return words;
}

}  // namespace

PlacedTurns place_turns(const ChatFormat& format, Conversation turns, bool add_generation_prompt,
                        const nlohmann::ordered_json& variables, size_t instruction_bytes) {
  std::vector<OuterWords> words(turns.size());
  for (size_t i = leading_instructions(turns); i < turns.size(); ++i) {
    if (!turns[i].is_assistant()) words[i] = mark(turns[i].text, i, i == 0 ? instruction_bytes : 0);
  }
  const std::string marked = format.render(turns, add_generation_prompt, variables);

  PlacedTurns placed{.places = std::vector<std::optional<Range>>(turns.size())};
  size_t done = 0;
  for (size_t at = marked.find(kMarker); at != std::string::npos; at = marked.find(kMarker, at + 1)) {
    size_t number = 0;
    const auto [end, failure] = std::from_chars(&marked[at + kMarker.size()], marked.data() + marked.size(), number);
    if (failure != std::errc() || *end != 'x' || number / 2 >= turns.size()) continue;
    placed.text.append(marked, done, at - done);
    done = end + 1 - marked.data();
    const auto& [first, last] = words[number / 2];
    std::optional<Range>& place = placed.places[number / 2];
    const int64_t here = std::ssize(placed.text);
    if (number % 2 == 0) {
      place = Range{here - (placed.text.ends_with(first) ? std::ssize(first) : 0), here};
    } else if (place) {
      place->end = here + (std::string_view(marked).substr(done).starts_with(last) ? std::ssize(last) : 0);
    }
  }
  placed.text.append(marked, done);
  return placed;
}

}  // namespace preftune::data
