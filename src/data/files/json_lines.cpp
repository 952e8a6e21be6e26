#include "data/files/json_lines.h"

#include <nlohmann/json.hpp>
#include <string>

#include "base/ascii.h"
#include "base/error.h"
#include "data/files/record_reader.h"
#include "text/unicode.h"

namespace preftune::data {
namespace {

// Names the usual causes of a parser's stop `at` a byte.
const char* hint_for(std::string_view line, size_t at) {
  const std::string_view rest = line.substr(at);
  if (text::find_invalid_utf8(line) != std::string_view::npos) return ". It is not UTF-8, so save the file as that";
  if (rest.starts_with("NaN") || rest.starts_with("Infinity")) return ". In place of NaN or Infinity, write null";
  if (rest.starts_with("//") || rest.starts_with('#') || rest.starts_with("```"))
    return ". Remove the comment or fence";
  if (rest.starts_with('\'')) return ". Strings need double quotes";
  const bool ends_in_comma = trimmed(rest) == ",";
  const bool closes_after_comma = rest.find_first_of("]}") == 0 && trimmed(line.substr(0, at)).ends_with(',');
  return ends_in_comma || closes_after_comma ? ". Remove the last comma" : "";
}

// `byte` counts from 1.
[[noreturn]] void refuse_syntax(std::string_view line, size_t byte) {
  if (byte > line.size()) throw InputError("this is not valid JSON (the line ends too early)");
  throw InputError("this is not valid JSON (look at byte {} of the {}){}", byte,
                   line.find('\n') == std::string_view::npos ? "line" : "row",
                   hint_for(line, std::max<size_t>(byte, 1) - 1));
}

}  // namespace

nlohmann::ordered_json parse_json_line(std::string_view line) {
  using Json = nlohmann::ordered_json;
  Json row;
  try {
    // Copying or rendering a value recurses, so its depth is bounded here.
    row = Json::parse(line, [](int depth, Json::parse_event_t, Json&) {
      if (depth > kDeepestNesting) throw InputError("the row is nested more than {} deep", kDeepestNesting);
      return true;
    });
  } catch (const Json::parse_error& failure) {
    refuse_syntax(line, failure.byte);
  } catch (const Json::out_of_range&) {
    throw InputError("a number in the row is too large");
  }
  if (!row.is_object()) throw InputError("the row is of type {}, where an object is needed", row.type_name());
  return row;
}

}  // namespace preftune::data
