#include "output/python_source.h"

#include <algorithm>
#include <cctype>
#include <ranges>

#include "base/ascii.h"

namespace preftune::output {
namespace {

constexpr size_t kLongestString = 500;

bool is_in_a_name(char letter) {
  const auto byte = static_cast<unsigned char>(letter);
  return byte >= 0x80 || std::isalnum(byte) != 0 || letter == '_' || letter == '.';
}

// `rest` starts after the opening `quotes`, and is left after the closing ones.
std::string_view take_string(std::string_view& rest, std::string_view quotes) {
  size_t end = 0;
  while (end < rest.size() && !rest.substr(end).starts_with(quotes) && (quotes.size() > 1 || rest[end] != '\n'))
    end += rest[end] == '\\' ? 2 : 1;
  const std::string_view text = rest.substr(0, end);
  rest.remove_prefix(std::min(rest.size(), end + quotes.size()));
  return text;
}

}  // namespace

PythonSource::PythonSource(std::string_view code) : statements(1) {
  if (code.starts_with(kByteOrderMark)) code.remove_prefix(kByteOrderMark.size());
  for (int depth = 0; !code.empty();) {
    const char letter = code.front();
    if (letter == '"' || letter == '\'') {
      const std::string quotes(code.starts_with(std::string(3, letter)) ? 3 : 1, letter);
      code.remove_prefix(quotes.size());
      const std::string_view text = take_string(code, quotes);
      if (quotes.size() == 1 && !text.empty() && text.size() <= kLongestString) strings.emplace_back(text);
      continue;
    }
    size_t length = 1;
    if (is_in_a_name(letter)) {
      length = std::ranges::find_if_not(code, is_in_a_name) - code.begin();
      statements.back().emplace_back(code.substr(0, length));
    } else if (letter == '#') {
      length = code.find('\n');
    } else if (letter == '\\') {
      length = code.starts_with("\\\r\n") ? 3 : 2;
    } else if (letter == '(' || letter == ')') {
      depth += letter == '(' ? 1 : -1;
    } else if ((letter == '\n' || letter == ';') && depth <= 0 && !statements.back().empty()) {
      statements.emplace_back();
    }
    code.remove_prefix(std::min(length, code.size()));
  }
}

bool PythonSource::mentions(std::string_view part_of_a_name) const {
  return std::ranges::any_of(statements | std::views::join,
                             [&](const std::string& name) { return name.find(part_of_a_name) != std::string::npos; });
}

}  // namespace preftune::output
