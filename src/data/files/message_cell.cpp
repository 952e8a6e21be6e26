#include "data/files/message_cell.h"

#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/error.h"
#include "data/files/column_names.h"
#include "data/python_literal.h"

namespace preftune::data {
namespace {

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

  std::string json = quote == '"' ? std::string(cell) : python_as_json(cell);
  if (nlohmann::json::accept(json)) return json;
  if (!starts_as_message) return std::nullopt;
  throw InputError("it starts as a list of messages, but is broken (a spreadsheet cuts a cell at 32,767 characters)");
}

}  // namespace preftune::data
