#include "data/left_out.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "data/cells.h"
#include "data/chat_format.h"
#include "data/columns.h"
#include "data/dialogue.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

// The start of the text's longest line.
std::string_view sample_of(std::string_view text) {
  constexpr size_t kSampleBytes = 64;
  std::string_view longest;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    if (trimmed(line).size() > longest.size()) longest = trimmed(line);
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return longest.substr(0, kSampleBytes);
}

bool row_lacks(const RowText& row, const Json& value) {
  return !value.is_null() && (!row.prompt || lacks(*row.prompt, value)) &&
         (row.whole.empty() || lacks(row.whole.front(), value));
}

}  // namespace

bool lacks(std::string_view text, const Json& value) {
  if (value.is_number()) return text.find(value.dump()) == text.npos;
  if (value.is_string()) {
    if (text.find(sample_of(value.get_ref<const std::string&>())) != text.npos) return false;
    const Json spelt = structure_in(value);
    return !spelt.is_array() || lacks(text, spelt);
  }
  if (!value.is_structured() || value.empty()) return false;
  if (value.is_array()) {
    if (has_column(value.back(), "role")) return lacks(text, column(value.back(), "content"));
    constexpr int64_t kSampleItems = 16;
    const auto end = value.begin() + std::min(std::ssize(value), kSampleItems);
    return std::any_of(value.begin(), end, [&](const Json& item) { return lacks(text, item); });
  }
  for (const char* key : {"text", "function", "name", "full_text"}) {
    if (value.contains(key)) return lacks(text, value[key]);
  }
  return lacks(text, value.front());
}

bool leaves_out_column(const Json& record, const RowText& row, bool is_imitated) {
  constexpr std::array kAsking{"system", "prompt",  "instruction", "question", "problem", "passage",
                               "input",  "context", "choices",     "options",  "history"};
  const auto is_left_out = [&](const char* name) { return row_lacks(row, column(record, name)); };
  // A single word, such as "off", is a flag.
  const Json& reasoning = column(record, "reasoning");
  const bool has_reasoning =
      reasoning.is_string() && reasoning.get_ref<const std::string&>().find(' ') != std::string::npos;
  return std::ranges::any_of(kAsking, is_left_out) || (is_imitated && has_reasoning && row_lacks(row, reasoning));
}

bool leaves_out_tools(const Json& record, const RowText& row, const ChatFormat* format) {
  const auto has_calls = [](const Conversation& turns) {
    return std::ranges::any_of(turns, [](const Turn& turn) { return !turn.calls.empty(); });
  };
  if (row.dialogue && !format->shows_calls() &&
      (has_calls(row.dialogue->prompt) || std::ranges::any_of(row.dialogue->answers, has_calls))) {
    return true;
  }
  const Json& given = column(record, "tools");
  const Json spelt = structure_in(given);
  const Json& tools = given.is_string() ? spelt : given;
  if (!tools.is_array() || tools.empty()) return false;
  const Json tool = tools.front().is_string() ? structure_in(tools.front()) : tools.front();
  if (!row.dialogue) return lacks(row.prompt ? *row.prompt : row.whole.front(), tool);
  // The first message may list the tools itself.
  const Conversation& turns = row.dialogue->prompt.empty() ? row.dialogue->answers.front() : row.dialogue->prompt;
  return !format->shows_tools() && lacks(turns.front().text, tool);
}

}  // namespace preftune::data
