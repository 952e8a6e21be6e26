#include "data/files/message_cell.h"

#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/error.h"
#include "data/files/column_names.h"
#include "data/files/json_text.h"
#include "text/unicode.h"

namespace preftune {
namespace {

// Takes what follows a backslash from `rest`. False unless it is an escape that repr() writes.
bool unescape(std::string_view& rest, std::string& text) {
  constexpr std::string_view kWritten = "\\'\"nrt";
  constexpr std::string_view kMeant = "\\'\"\n\r\t";
  if (rest.empty()) return false;
  const char kind = rest.front();
  rest.remove_prefix(1);
  if (const size_t at = kWritten.find(kind); at != std::string_view::npos) {
    text += kMeant[at];
    return true;
  }
  const size_t digits = kind == 'x' ? 2 : kind == 'u' ? 4 : kind == 'U' ? 8 : 0;
  uint32_t code = 0;
  if (digits == 0 || rest.size() < digits) return false;
  const std::string_view hex = rest.substr(0, digits);
  if (std::from_chars(hex.data(), hex.data() + hex.size(), code, 16).ptr != hex.data() + hex.size()) return false;
  if (code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) return false;
  append_character(text, code);
  rest.remove_prefix(digits);
  return true;
}

// Takes a string in either kind of quotes from `rest`.
bool translate_string(std::string_view& rest, std::string& json) {
  const char quote = rest.front();
  rest.remove_prefix(1);
  std::string text;
  while (!rest.empty()) {
    const char byte = rest.front();
    rest.remove_prefix(1);
    if (byte == quote) {
      append_json_string(json, text);
      return true;
    }
    if (byte != '\\') {
      text += byte;
    } else if (!unescape(rest, text)) {
      return false;
    }
  }
  return false;
}

void translate_other(std::string_view& rest, std::string& json) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kWords{
      {{"None", "null"}, {"nan", "null"}, {"True", "true"}, {"False", "false"}}};
  for (const auto& [python, word] : kWords) {
    if (!rest.starts_with(python)) continue;
    json += word;
    return rest.remove_prefix(python.size());
  }
  if (rest.front() == '{' && json.ends_with('}')) json += ',';  // NumPy puts none between an array's items.
  if (kBlanks.find(rest.front()) == std::string_view::npos) json += rest.front();
  rest.remove_prefix(1);
}

// Empty if a string is broken.
std::string python_to_json(std::string_view rest) {
  std::string json;
  while (!rest.empty()) {
    if (rest.front() != '\'' && rest.front() != '"') {
      translate_other(rest, json);
    } else if (!translate_string(rest, json)) {
      return "";
    }
  }
  return json;
}

bool names(std::string_view cell, char quote, std::string_view role, std::string_view content) {
  const auto has = [&](std::string_view name) { return cell.find(fmt::format("{0}{1}{0}", quote, name)) != cell.npos; };
  return has(role) && has(content);
}

}  // namespace

std::optional<std::string> messages_in_cell(std::string_view cell) {
  cell = trimmed(cell);
  std::string_view rest = cell;
  for (const char opening : {'[', '{'}) {
    if (!rest.starts_with(opening)) return std::nullopt;
    rest = trimmed(rest.substr(1));
  }
  if (!rest.starts_with('"') && !rest.starts_with('\'')) return std::nullopt;
  const char quote = rest.front();
  rest.remove_prefix(1);
  const bool starts_as_message = is_message_field(take_until(rest, quote));
  const std::string lower = lower_case(cell);
  const bool named = names(lower, quote, "role", "content") || names(lower, quote, "from", "value");
  if (!named) return std::nullopt;

  std::string json = quote == '"' ? std::string(cell) : python_to_json(cell);
  if (nlohmann::json::accept(json)) return json;
  if (!starts_as_message) return std::nullopt;
  throw InputError("it starts as a list of messages, but is broken (a spreadsheet cuts a cell at 32,767 characters)");
}

}  // namespace preftune
