// Jinja's filters, with transformers' own `tojson`.
#include <algorithm>
#include <cmath>
#include <optional>

#include "base/number_text.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace preftune::text::jinja {
namespace {

using Self = const Value&;
using Given = const Arguments&;

Value generator(List items) { return Value(std::move(items), Value::Kind::kGenerator); }

Value text_method(std::string_view name, Self subject, Given given) {
  const Value text = to_text(subject);
  return find_method(text, name)(text, given);
}

template <class Number, class... Base>
std::optional<Number> parse_number(std::string_view text, Base... base) {
  text = strip(text, {}, true, true);
  if (text.starts_with('+')) text.remove_prefix(1);
  return exact_number<Number>(text, base...);
}

// Follows a path such as "function.name" or "0". An absent path leads to the item itself.
Value follow(Value item, const Value& path) {
  if (path.is_absent()) return item;
  if (!path.is_string()) return get_item(item, path);
  for (const Value& step : split(path.string(), ".", -1)) {
    const std::optional<int64_t> index = parse_number<int64_t>(step.string());
    item = get_item(item, index ? Value(*index) : step);
  }
  return item;
}

// Each item, after the key by which it is compared.
Dict with_keys(const List& items, const Value& path, const Value& case_sensitive) {
  Dict keyed;
  for (const Value& item : items) {
    const Value key = follow(item, path);
    keyed.emplace_back(key.is_string() && !case_sensitive.truthy() ? to_lower(key.string()) : key, item);
  }
  return keyed;
}

Value sorted(Dict keyed, bool descending) {
  sort_by_first(keyed, descending);
  List items;
  for (const auto& entry : keyed) items.push_back(entry.second);
  return Value(std::move(items));
}

Value sort(Self subject, Given given) {
  const auto [reverse, case_sensitive, path] = given.bind("reverse", "case_sensitive", "attribute");
  return sorted(with_keys(iterate(subject), path, case_sensitive), reverse.truthy());
}

Value dictsort(Self subject, Given given) {
  const auto [case_sensitive, by, reverse] = given.bind("case_sensitive", "by", "reverse");
  if (by.or_else("key") != "key" && by != "value") throw InputError("dictsort sorts by 'key' or by 'value'");
  return sorted(with_keys(pairs_of(subject.entries()), by == "value" ? 1 : 0, case_sensitive), reverse.truthy());
}

Value extreme(Self subject, Given given, bool largest) {
  const auto [case_sensitive, path] = given.bind("case_sensitive", "attribute");
  return get_item(sorted(with_keys(iterate(subject), path, case_sensitive), largest), 0);
}

Value unique(Self subject, Given given) {
  const auto [case_sensitive, path] = given.bind("case_sensitive", "attribute");
  List seen;
  List items;
  for (const auto& [key, item] : with_keys(iterate(subject), path, case_sensitive)) {
    if (std::ranges::find(seen, key) != seen.end()) continue;
    seen.push_back(key);
    items.push_back(item);
  }
  return generator(std::move(items));
}

Value join(Self subject, Given given) {
  const auto [separator, path] = given.bind("d", "attribute");
  List texts = iterate(subject);
  for (Value& item : texts) item = to_text(follow(item, path));
  return text_method("join", separator, {{Value(std::move(texts))}});
}

Value sum(Self subject, Given given) {
  const auto [path, start] = given.bind("attribute", "start");
  Value total = start.or_else(0);
  for (const Value& item : iterate(subject)) total = apply_operator(Operator::kAdd, total, follow(item, path));
  return total;
}

// Removes the first positional argument.
Value shift(Arguments& arguments) {
  if (arguments.positional.empty()) throw InputError("a filter lacks an argument");
  Value first = arguments.positional.front();
  arguments.positional.erase(arguments.positional.begin());
  return first;
}

Value map(Self subject, Given given) {
  thread_local int depth = 0;
  const Nesting nesting(depth, Value::kMaxDepth);  // map('map', 'map', ...) on a string could go on and on.
  List items = subject.truthy() ? iterate(subject) : List();
  if (given.positional.empty()) {
    const auto [path, fallback] = given.bind("attribute", "default");
    for (Value& item : items) {
      item = follow(item, path.defined());
      if (!fallback.is_absent()) item = item.or_else(fallback);
    }
  } else {
    Arguments rest = given;
    const Value name = shift(rest);
    for (Value& item : items) item = apply_filter(name.string(), item, rest);
  }
  return generator(std::move(items));
}

Value select(Self subject, Given given, bool by_attribute, bool wanted) {
  Arguments rest = given;
  const Value path = by_attribute ? shift(rest) : Value();
  const Value test = rest.positional.empty() ? Value() : shift(rest);
  List items = subject.truthy() ? iterate(subject) : List();
  std::erase_if(items, [&](const Value& item) {
    const Value tested = follow(item, path);
    return (test.is_undefined() ? tested.truthy() : apply_test(test.string(), tested, rest)) != wanted;
  });
  return generator(std::move(items));
}

Value batch(Self subject, Given given) {
  const auto [size, fill] = given.bind("linecount", "fill_with");
  if (size.integer() < 1) throw InputError("a batch must hold at least one item");
  List batches;
  List current;
  for (const Value& item : iterate(subject)) {
    if (std::ssize(current) == size.integer()) batches.emplace_back(std::exchange(current, {}));
    current.push_back(item);
  }
  if (!current.empty() && !fill.is_absent()) {
    spend(size.integer(), sizeof(Value));
    current.resize(size.integer(), fill);
  }
  if (!current.empty()) batches.emplace_back(std::move(current));
  return generator(std::move(batches));
}

Value reverse(Self subject, Given given) {
  if (alone(subject, given).is_string()) return get_slice(subject, nullptr, nullptr, -1);
  List items = iterate(subject);
  std::ranges::reverse(items);
  return subject.kind() == Value::Kind::kGenerator ? Value(std::move(items)) : generator(std::move(items));
}

Value end_item(Self subject, Given given, int index) {
  return get_item(alone(subject, given).is_array() || subject.is_string() ? subject : Value(iterate(subject)), index);
}

Value fallback(Self subject, Given given) {
  const auto [other, if_false] = given.bind("default_value", "boolean");
  if (!subject.is_undefined() && (subject.truthy() || !if_false.truthy())) return subject;
  return given.positional.empty() ? other.or_else("") : other;
}

std::string indentation(const Value& width) {
  return width.is_string() ? width.string() : repeat(" ", width.integer());
}

Value indent(Self subject, Given given) {
  const auto [width, first, blank] = given.bind("width", "first", "blank");
  const std::string margin = indentation(width.or_else(4));
  const List lines = split_lines(subject.string() + "\n", false);
  std::string result;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) result += '\n';
    if (i == 0 ? first.truthy() : blank.truthy() || lines[i].truthy()) append(result, margin);
    append(result, lines[i].string());
  }
  return result;
}

Value tojson(Self subject, Given given) {
  const auto [ascii, width, separators, sort_keys] = given.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = ascii.truthy(), .sort_keys = sort_keys.truthy()};
  if (!width.is_absent()) {
    style.indent = indentation(width);
    style.item_separator = ",";
  }
  if (!separators.is_absent()) {
    style.item_separator = get_item(separators, 0).string();
    style.key_separator = get_item(separators, 1).string();
  }
  return to_json(subject, style);
}

Value to_float(Self subject, Given given) {
  const Value otherwise = given.bind("default")[0].or_else(0.0);
  if (subject.defined().is_number()) return subject.number();
  const std::optional<double> number = subject.is_string() ? parse_number<double>(subject.string()) : std::nullopt;
  return number ? Value(*number) : otherwise;
}

Value to_int(Self subject, Given given) {
  const auto [otherwise, base] = given.bind("default", "base");
  if (subject.is_string()) {
    const int64_t radix = base.or_else(10).integer();
    if (radix < 2 || radix > 36) throw InputError("the base of an integer must be from 2 to 36");
    if (const auto number = parse_number<int64_t>(subject.string(), static_cast<int>(radix))) return *number;
  }
  const Value number = subject.is_integer() ? subject : to_float(subject, {{nullptr}});
  return number.is_none() || std::isnan(number.number()) ? otherwise.or_else(0) : truncate_number(number);
}

Value round_number(Self subject, Given given) {
  const auto [precision, method] = given.bind("precision", "method");
  const int64_t digits = std::clamp<int64_t>(precision.or_else(0).integer(), -300, 300);
  const double scale = std::pow(10.0, static_cast<double>(digits));
  if (method == "ceil") return std::ceil(subject.number() * scale) / scale;
  if (method == "floor") return std::floor(subject.number() * scale) / scale;
  if (method.or_else("common") != "common") throw InputError("round's method is 'common', 'ceil' or 'floor'");
  // Printing rounds the exact binary value, as Python does.
  const Value rounded = digits >= 0 ? to_float(fmt::format("{:.{}f}", subject.number(), digits), {})
                                    : std::nearbyint(subject.number() * scale) * std::pow(10.0, -digits);
  return subject.is_integer() ? truncate_number(rounded) : rounded;
}

Value truncate(Self subject, Given given) {
  const auto [size, kill_words, end, leeway] = given.bind("length", "killwords", "end", "leeway");
  const Value limit = size.or_else(255);
  const Value mark = end.or_else("...");
  if (!less(apply_operator(Operator::kAdd, limit, leeway.is_absent() ? 5 : leeway), length(subject))) return subject;
  const Value kept = get_slice(subject, 0, apply_operator(Operator::kSubtract, limit, length(mark)), 1);
  return (kill_words.truthy() ? kept : split_from_right(kept.string(), " ", 1)[0]).string() + mark.string();
}

Value format(Self subject, Given given) {
  const Value values = given.keywords.empty() ? Value(given.positional, Value::Kind::kTuple) : Value(given.keywords);
  return format_percent(to_text(subject), values);
}

Value replace_text(Self subject, Given given) {
  const auto [from, to, limit] = given.bind("old", "new", "count");
  return replace(to_text(subject), to_text(from), to_text(to), limit.is_absent() ? -1 : limit.integer());
}

Value escape(Self subject, Given given) {
  return alone(subject, given).is_markup() ? subject : Value::markup(escape_html(to_text(subject)));
}

Value count(Self subject, Given given) { return length(alone(subject, given)); }

bool in_title_word(char32_t c) { return !is_space(c) && std::u32string_view(U"-({[<").find(c) == std::string::npos; }

constexpr std::pair<std::string_view, Method> kFilters[] = {
    {"abs",
     [](Self s, Given g) { return apply_operator(less(alone(s, g), 0) ? Operator::kSubtract : Operator::kAdd, 0, s); }},
    {"batch", batch},
    {"capitalize", [](Self s, Given g) { return text_method("capitalize", s, g); }},
    {"center", [](Self s, Given g) { return text_method("center", s, {{g.bind("width")[0].or_else(80)}}); }},
    {"count", count},
    {"d", fallback},
    {"default", fallback},
    {"dictsort", dictsort},
    {"e", escape},
    {"escape", escape},
    {"first", [](Self s, Given g) { return end_item(s, g, 0); }},
    {"float", to_float},
    {"format", format},
    {"indent", indent},
    {"int", to_int},
    {"items", [](Self s, Given g) { return generator(alone(s, g).is_undefined() ? List() : pairs_of(s.entries())); }},
    {"join", join},
    {"last", [](Self s, Given g) { return end_item(s, g, -1); }},
    {"length", count},
    {"list", [](Self s, Given g) { return Value(iterate(alone(s, g))); }},
    {"lower", [](Self s, Given g) { return text_method("lower", s, g); }},
    {"map", map},
    {"max", [](Self s, Given g) { return extreme(s, g, true); }},
    {"min", [](Self s, Given g) { return extreme(s, g, false); }},
    {"reject", [](Self s, Given g) { return select(s, g, false, false); }},
    {"rejectattr", [](Self s, Given g) { return select(s, g, true, false); }},
    {"replace", replace_text},
    {"reverse", reverse},
    {"round", round_number},
    {"safe", [](Self s, Given g) { return Value::markup(to_text(alone(s, g))); }},
    {"select", [](Self s, Given g) { return select(s, g, false, true); }},
    {"selectattr", [](Self s, Given g) { return select(s, g, true, true); }},
    {"sort", sort},
    {"string", [](Self s, Given g) -> Value { return alone(s, g).is_string() ? s : to_text(s); }},
    {"sum", sum},
    {"title", [](Self s, Given g) -> Value { return capitalize_words(to_text(alone(s, g)), in_title_word); }},
    {"tojson", tojson},
    {"trim", [](Self s, Given g) { return text_method("strip", s, g); }},
    {"truncate", truncate},
    {"unique", unique},
    {"upper", [](Self s, Given g) { return text_method("upper", s, g); }},
};

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  spend(4 * kStepCost);
  spend(arguments.positional.size() + 2 * arguments.keywords.size(), sizeof(Value));  // A filter may copy them.
  for (const auto& [known, filter] : kFilters) {
    if (name == known) return filter(subject, arguments);
  }
  throw InputError("the filter '{}' is unknown or not supported", name);
}

}  // namespace preftune::text::jinja
