#include "data/left_out.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "data/cells.h"
#include "data/columns.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

// The start of one string in the value: a list's last, or a mapping's first.
std::string sample_of(const Json& value) {
  constexpr size_t kSampleBytes = 48;
  if (value.is_string()) {
    if (const Json spelt = structure_in(value); spelt.is_array()) return sample_of(spelt);
    const std::string_view text = trimmed(value.get_ref<const std::string&>());
    return std::string(trimmed(text.substr(0, std::min(text.find('\n'), kSampleBytes))));
  }
  if (!value.is_structured() || value.empty()) return "";
  if (value.is_array()) return sample_of(value.back());
  for (const char* key : {"content", "text", "value", "function", "name", "full_text"}) {
    if (value.contains(key)) return sample_of(value[key]);
  }
  return sample_of(value.front());
}

bool row_lacks(const RowText& row, const Json& value) {
  return !value.is_null() && (!row.prompt || lacks(*row.prompt, value)) &&
         (row.whole.empty() || lacks(row.whole.front(), value));
}

}  // namespace

bool lacks(std::string_view text, const Json& value) { return text.find(sample_of(value)) == text.npos; }

bool leaves_out_column(const Json& record, const RowText& row, bool is_imitated) {
  constexpr std::array kAsking{"prompt",  "instruction", "question", "input",
                               "context", "choices",     "options",  "history"};
  const auto is_left_out = [&](const char* name) { return row_lacks(row, column(record, name)); };
  return std::ranges::any_of(kAsking, is_left_out) || (is_imitated && is_left_out("reasoning"));
}

bool leaves_out_tools(const Json& record, const RowText& row) {
  const Json& given = column(record, "tools");
  const Json spelt = structure_in(given);
  const Json& tools = given.is_string() ? spelt : given;
  if (!tools.is_array() || tools.empty()) return false;
  const Json& tool = tools.front();
  // A completion that calls the tool names it too.
  const std::string_view shown = row.prompt ? *row.prompt : row.whole.front();
  return lacks(shown, tool.is_string() ? structure_in(tool) : tool);
}

}  // namespace preftune::data
