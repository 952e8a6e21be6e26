// The methods of Python's strings, lists and mappings.
#include <algorithm>
#include <span>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace preftune::text::jinja {
namespace {

using Self = const Value&;
using Given = const Arguments&;
using Entry = std::pair<std::string_view, Method>;
constexpr size_t kNotFound = std::string_view::npos;

Value strip_text(Self self, Given given, bool left, bool right) {
  return strip(self.string(), given.bind("chars")[0], left, right);
}

Value split_text(Self self, Given given, List (*splitter)(std::string_view, const Value&, int64_t)) {
  const auto [separator, limit] = given.bind("sep", "maxsplit");
  return Value(splitter(self.string(), separator, limit.or_else(-1).integer()));
}

Value window(Self self, const Value& start, const Value& end) {
  return start.is_absent() && end.is_absent() ? self : get_slice(self, start.or_else(nullptr), end.or_else(nullptr), 1);
}

Value has_affix(Self self, Given given, bool prefix) {
  const auto [affixes, start, end] = given.bind("affix", "start", "end");
  const Value part = window(self, start, end);
  const std::string& text = part.string();
  for (const Value& affix : affixes.kind() == Value::Kind::kTuple ? iterate(affixes) : List{affixes}) {
    if (prefix ? text.starts_with(affix.string()) : text.ends_with(affix.string())) return true;
  }
  return false;
}

Value without_affix(Self self, Given given, bool prefix) {
  const std::string affix = given.bind("affix")[0].string();
  const std::string& text = self.string();
  if (prefix ? !text.starts_with(affix) : !text.ends_with(affix)) return self;
  return text.substr(prefix ? affix.size() : 0, text.size() - affix.size());
}

Value find_text(Self self, Given given, bool last, bool must_exist) {
  const auto [sought, start, end] = given.bind("sub", "start", "end");
  const Value part = window(self, start, end);
  const std::string_view text = part.string();
  const size_t at = last ? find_last(text, sought.string()) : find_first(text, sought.string());
  if (at != kNotFound)
    return length(self) - length(window(self, start, nullptr)) + count_characters(text.substr(0, at));
  if (must_exist) throw InputError("the string does not contain {}", to_repr(sought));
  return -1;
}

Value count_text(Self self, Given given) {
  const auto [sought, start, end] = given.bind("sub", "start", "end");
  const Value part = window(self, start, end);
  return sought.string().empty() ? length(part) + 1 : split(part.string(), sought, -1).size() - 1;
}

Value partition(Self self, Given given, bool last) {
  const Value separator = given.bind("sep")[0].string();
  const List parts = (last ? split_from_right : split)(self.string(), separator, 1);
  return Value(parts.size() == 2 ? List{parts[0], separator, parts[1]}
               : last            ? List{"", "", self}
                                 : List{self, "", ""},
               Value::Kind::kTuple);
}

Value replace_text(Self self, Given given) {
  const auto [from, to, limit] = given.bind("old", "new", "count");
  return replace(self.string(), from.string(), to.string(), limit.or_else(-1).integer());
}

Value join_texts(Self self, Given given) {
  std::string result;
  bool first = true;
  for (const Value& item : iterate(given.bind("iterable")[0])) {
    if (!std::exchange(first, false)) append(result, self.string());
    append(result, item.string());
  }
  return result;
}

Value pad_text(Self self, Given given, char align) {
  const auto [width, fill] = given.bind("width", "fillchar");
  return pad(self.string(), width.integer(), align, fill.or_else(" ").string());
}

Value zero_fill(Self self, Given given) {
  const std::string& text = self.string();
  const int sign = text.starts_with('-') || text.starts_with('+') ? 1 : 0;
  return text.substr(0, sign) +
         pad(text.substr(sign), std::max<int64_t>(given.bind("width")[0].integer(), 0) - sign, '>', "0");
}

Value consists_of(std::string_view text, bool (*matches)(char32_t)) {
  return !text.empty() && trim_front(text, matches).empty();
}

bool has_any(std::string_view text, bool (*matches)(char32_t)) {
  return !trim_front(text, [&](char32_t c) { return !matches(c); }).empty();
}

bool is_cased(char32_t c) { return is_upper(c) || is_lower(c); }
bool is_alphanumeric(char32_t c) { return is_letter(c) || is_digit(c); }

constexpr Entry kStringMethods[] = {
    {"capitalize", [](Self s, Given g) -> Value { return capitalize(alone(s, g).string()); }},
    {"center", [](Self s, Given g) { return pad_text(s, g, '^'); }},
    {"count", count_text},
    {"endswith", [](Self s, Given g) { return has_affix(s, g, false); }},
    {"find", [](Self s, Given g) { return find_text(s, g, false, false); }},
    {"format", [](Self s, Given g) -> Value { return format_braces(s.string(), g); }},
    {"index", [](Self s, Given g) { return find_text(s, g, false, true); }},
    {"isalnum", [](Self s, Given g) { return consists_of(alone(s, g).string(), is_alphanumeric); }},
    {"isalpha", [](Self s, Given g) { return consists_of(alone(s, g).string(), is_letter); }},
    {"isdigit", [](Self s, Given g) { return consists_of(alone(s, g).string(), is_digit); }},
    {"islower",
     [](Self s, Given g) -> Value {
       return has_any(alone(s, g).string(), is_lower) && !has_any(s.string(), is_upper);
     }},
    {"isspace", [](Self s, Given g) { return consists_of(alone(s, g).string(), is_space); }},
    {"isupper",
     [](Self s, Given g) -> Value {
       return has_any(alone(s, g).string(), is_upper) && !has_any(s.string(), is_lower);
     }},
    {"join", join_texts},
    {"ljust", [](Self s, Given g) { return pad_text(s, g, '<'); }},
    {"lower", [](Self s, Given g) -> Value { return to_lower(alone(s, g).string()); }},
    {"lstrip", [](Self s, Given g) { return strip_text(s, g, true, false); }},
    {"partition", [](Self s, Given g) { return partition(s, g, false); }},
    {"removeprefix", [](Self s, Given g) { return without_affix(s, g, true); }},
    {"removesuffix", [](Self s, Given g) { return without_affix(s, g, false); }},
    {"replace", replace_text},
    {"rfind", [](Self s, Given g) { return find_text(s, g, true, false); }},
    {"rindex", [](Self s, Given g) { return find_text(s, g, true, true); }},
    {"rjust", [](Self s, Given g) { return pad_text(s, g, '>'); }},
    {"rpartition", [](Self s, Given g) { return partition(s, g, true); }},
    {"rsplit", [](Self s, Given g) { return split_text(s, g, split_from_right); }},
    {"rstrip", [](Self s, Given g) { return strip_text(s, g, false, true); }},
    {"split", [](Self s, Given g) { return split_text(s, g, split); }},
    {"splitlines", [](Self s, Given g) { return Value(split_lines(s.string(), g.bind("keepends")[0].truthy())); }},
    {"startswith", [](Self s, Given g) { return has_affix(s, g, true); }},
    {"strip", [](Self s, Given g) { return strip_text(s, g, true, true); }},
    {"title", [](Self s, Given g) -> Value { return capitalize_words(alone(s, g).string(), is_cased); }},
    {"upper", [](Self s, Given g) -> Value { return to_upper(alone(s, g).string()); }},
    {"zfill", zero_fill},
};

Value index_of(Self self, Given given) {
  const auto [sought] = given.bind("value");
  const auto found = std::ranges::find(self.items(), sought);
  if (found == self.items().end()) throw InputError("{} is not in the list", to_repr(sought));
  return found - self.items().begin();
}

constexpr Entry kListMethods[] = {
    {"copy", alone},
    {"count", [](Self s, Given g) -> Value { return std::ranges::count(s.items(), g.bind("value")[0]); }},
    {"index", index_of},
};

Value get_entry(Self self, Given given) {
  const auto [key, fallback] = given.bind("key", "default");
  if (const Value* found = find_entry(self.entries(), key)) return *found;
  return given.positional.size() > 1 ? fallback : fallback.or_else(nullptr);
}

Value values_of(Self self, Given given) {
  List values;
  given.bind();
  for (const auto& entry : self.entries()) values.push_back(entry.second);
  return Value(std::move(values));
}

constexpr Entry kDictMethods[] = {
    {"copy", alone},
    {"get", get_entry},
    {"items", [](Self s, Given g) { return Value(pairs_of(alone(s, g).entries())); }},
    {"keys", [](Self s, Given g) { return Value(iterate(alone(s, g))); }},
    {"values", values_of},
};

}  // namespace

// Methods that would change a list or a mapping are absent, as in the immutable sandbox that transformers uses.
Method find_method(const Value& self, std::string_view name) {
  std::span<const Entry> methods;
  if (self.is_string()) methods = kStringMethods;
  if (self.is_array()) methods = kListMethods;
  if (self.is_dict()) methods = kDictMethods;
  const auto found = std::ranges::find(methods, name, &Entry::first);
  return found == methods.end() ? nullptr : found->second;
}

}  // namespace preftune::text::jinja
