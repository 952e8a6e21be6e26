#include "text/jinja/printing.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "text/jinja/budget.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace preftune::text::jinja {
namespace {

// fmt picks the same shortest digits as Python, and the same range for exponents.
std::string spell_float(double number) {
  if (std::isnan(number)) return "nan";
  const std::string text = fmt::format("{}", number);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string quote_python(std::string_view text) {
  const char quote = text.find('\'') != std::string::npos && text.find('"') == std::string::npos ? '"' : '\'';
  std::string out(1, quote);
  for (size_t at = 0; at < text.size();) {
    const uint32_t c = next_character(text, at);
    if (c == '\n' || c == '\r' || c == '\t') {
      out += c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t";
    } else if (is_printable(c)) {
      if (c == '\\' || c == static_cast<uint32_t>(quote)) out += '\\';
      append_character(out, c);
    } else {
      append(out, fmt::format(fmt::runtime(c < 0x100 ? "\\x{:02x}" : c < 0x10000 ? "\\u{:04x}" : "\\U{:08x}"), c));
    }
  }
  return out + quote;
}

std::string quote_json(std::string_view text, bool ensure_ascii) {
  constexpr std::u32string_view kEscaped = U"\"\\\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\bfnrt";
  std::string out = "\"";
  for (size_t at = 0; at < text.size();) {
    const uint32_t c = next_character(text, at);
    if (const size_t index = kEscaped.find(c); index != std::string::npos) {
      out += {'\\', kLetters[index]};
    } else if (c >= 0x20 && (!ensure_ascii || c < 0x7F)) {
      append_character(out, c);
    } else if (c < 0x10000) {
      append(out, fmt::format("\\u{:04x}", c));
    } else {
      append(out, fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((c - 0x10000) >> 10), 0xDC00 + (c & 0x3FF)));
    }
  }
  return out + '"';
}

void write_repr(std::string& out, const Value& value) {
  spend(kStepCost);
  if (value.is_string()) return append(out, quote_python(value.string()));
  if (value.is_undefined()) return append(out, "Undefined");
  if (!value.is_array() && !value.is_dict()) return append(out, to_text(value));
  const std::string_view brackets = value.is_dict() ? "{}" : value.kind() == Value::Kind::kTuple ? "()" : "[]";
  const size_t count = length(value);
  out += brackets[0];
  for (size_t i = 0; i < count; ++i) {
    if (i > 0) out += ", ";
    if (value.is_dict()) {
      write_repr(out, value.entries()[i].first);
      out += ": ";
    }
    write_repr(out, value.is_dict() ? value.entries()[i].second : value.items()[i]);
  }
  if (count == 1 && brackets == "()") out += ',';
  out += brackets[1];
}

std::string spell_json_scalar(const Value& value) {
  if (value.is_none()) return "null";
  if (!value.is_number()) value.refuse("a value that JSON can hold");
  if (value.kind() == Value::Kind::kBool) return value.truthy() ? "true" : "false";
  if (std::isnan(value.number())) return "NaN";
  if (std::isinf(value.number())) return value.number() > 0 ? "Infinity" : "-Infinity";
  return to_text(value);
}

void write_json(std::string& out, const Value& value, const JsonStyle& style, int level) {
  spend(kStepCost);
  if (value.is_string()) return append(out, quote_json(value.string(), style.ensure_ascii));
  if (!value.is_array() && !value.is_dict()) return append(out, spell_json_scalar(value));
  const size_t count = length(value);
  const auto break_line = [&](int indents) {
    if (style.indent && count > 0) out.append("\n").append(repeat(*style.indent, indents));
  };
  Dict entries = value.is_dict() ? value.entries() : Dict();
  if (style.sort_keys) sort_by_first(entries, false);
  out += value.is_dict() ? '{' : '[';
  for (size_t i = 0; i < count; ++i) {
    if (i > 0) append(out, style.item_separator);
    break_line(level + 1);
    if (value.is_dict()) {
      const Value& key = entries[i].first;
      append(out, quote_json(key.is_string() ? key.string() : spell_json_scalar(key), style.ensure_ascii));
      append(out, style.key_separator);
    }
    write_json(out, value.is_dict() ? entries[i].second : value.items()[i], style, level + 1);
  }
  break_line(level);
  out += value.is_dict() ? '}' : ']';
}

std::string format_character(const Value& value, std::string_view options);

// fmt's format specifications are Python's, for strings and numbers.
std::string format_field(const Value& value, std::string_view specification) {
  if (specification.empty()) return to_text(value);
  spend(specification.size(), specification.size());  // A number is read from each place.
  for (size_t at = 0; at < specification.size(); ++at) {
    uint16_t size = 0;
    if (std::from_chars(&specification[at], specification.data() + specification.size(), size).ec ==
        std::errc::result_out_of_range) {
      throw InputError("the format '{}' is too wide", specification);
    }
  }
  if (specification.back() == 'c') return format_character(value, specification.substr(0, specification.size() - 1));
  const std::string format = fmt::format("{{:{}}}", specification);
  const bool as_float = std::string_view("eEfFgG").find(specification.back()) != std::string::npos;
  try {
    if (value.is_integer() && !as_float) return fmt::format(fmt::runtime(format), value.integer());
    if (value.is_number()) return fmt::format(fmt::runtime(format), value.number());
    return fmt::format(fmt::runtime(format), value.string());
  } catch (const fmt::format_error& error) {
    throw InputError("cannot format a {} with '{}': {}", value.type_name(), specification, error.what());
  }
}

// fmt would write a byte, where Python writes a character.
std::string format_character(const Value& value, std::string_view options) {
  std::string text;
  if (value.is_integer()) {
    const int64_t code = value.integer();
    if (is_character(code)) append_character(text, code);
  } else {
    text = value.string();
  }
  if (count_characters(text) != 1) throw InputError("{} is not a character", to_repr(value));
  const bool aligned = options.empty() || options.find_first_of("<>^") != std::string::npos;
  return format_field(text, fmt::format("{}{}s", aligned ? "" : ">", options));
}

// One conversion of the % operator: its flags, width and precision, then its letter.
std::string format_conversion(const Value& value, std::string_view options, char letter) {
  const bool left = options.starts_with('-');
  const std::string rest(options.substr(left ? 1 : 0));
  if (letter == 's' || letter == 'r') {
    const std::string text = letter == 's' ? to_text(value) : to_repr(value);
    return options.empty() ? text : format_field(text, (left ? "<" : ">") + rest);
  }
  const bool decimal = letter == 'd' || letter == 'i';
  return format_field(decimal ? truncate_number(value) : value, (left ? "<" : "") + rest + (decimal ? 'd' : letter));
}

}  // namespace

std::string to_text(const Value& value) {
  using enum Value::Kind;
  switch (value.kind()) {
    case kUndefined:
      return "";
    case kNone:
      return "None";
    case kBool:
      return value.truthy() ? "True" : "False";
    case kInt:
      return std::to_string(value.integer());
    case kFloat:
      return spell_float(value.number());
    case kString:
      return value.string();
    case kList:
    case kTuple:
    case kDict:
      return to_repr(value);
    default:
      return fmt::format("<{}>", value.type_name());
  }
}

std::string to_repr(const Value& value) {
  std::string out;
  write_repr(out, value);
  return out;
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string out;
  write_json(out, value, style, 0);
  return out;
}

std::string format_percent(std::string_view format, const Value& values) {
  const List list = values.kind() == Value::Kind::kTuple ? values.items() : List{values};
  std::string out;
  size_t used = 0;
  for (size_t at = 0; (at = format.find('%')) != std::string::npos;) {
    append(out, format.substr(0, at++));
    std::optional<Value> named;
    if (const size_t close = format.substr(at).starts_with('(') ? format.find(')', at) : 0; close + 1 > at) {
      named = get_item(values, format.substr(at + 1, close - at - 1)).defined();
      at = close + 1;
    }
    const size_t end = format.find_first_not_of("-+ #.0123456789", at);
    if (end == std::string::npos) throw InputError("the format ends inside a % conversion");
    if (format[end] == '%') {
      out += '%';
    } else {
      if (!named && used == list.size()) throw InputError("too few values for the format");
      append(out, format_conversion(named ? *named : list[used++], format.substr(at, end - at), format[end]));
    }
    format.remove_prefix(end + 1);
  }
  if (used < list.size() && !values.is_dict()) throw InputError("too many values for the format");
  return out.append(format);
}

std::string format_braces(std::string_view format, const Arguments& arguments) {
  std::string out;
  size_t next = 0;
  for (size_t at = 0; (at = format.find_first_of("{}")) != std::string::npos;) {
    append(out, format.substr(0, at));
    format.remove_prefix(at);
    if (format.starts_with("{{") || format.starts_with("}}")) {
      out += format[0];
      format.remove_prefix(2);
      continue;
    }
    const size_t end = format.find_first_of("{}", 1);
    if (format[0] == '}' || end == std::string::npos || format[end] == '{')
      throw InputError("unpaired brace in a format");
    const std::string_view field = format.substr(1, end - 1);
    std::string_view name = field.substr(0, field.find(':'));
    const std::string_view specification = field.substr(std::min(name.size() + 1, field.size()));
    const bool as_repr = name.ends_with("!r");
    if (as_repr || name.ends_with("!s")) name.remove_suffix(2);
    size_t index = name.empty() ? next++ : arguments.positional.size();
    const bool numbered =
        std::from_chars(name.data(), name.data() + name.size(), index).ptr == name.data() + name.size();
    const Value* value = numbered && index < arguments.positional.size() ? &arguments.positional[index]
                                                                         : find_entry(arguments.keywords, name);
    if (value == nullptr) throw InputError("no value for the field {{{}}} of a format", field);
    append(out, format_field(as_repr ? to_repr(*value) : *value, specification));
    format.remove_prefix(end + 1);
  }
  return out.append(format);
}

}  // namespace preftune::text::jinja
