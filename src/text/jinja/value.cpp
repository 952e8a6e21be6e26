#include "text/jinja/value.h"

#include <algorithm>

#include "text/jinja/budget.h"

namespace preftune::text::jinja {
namespace {

int16_t depth_above(int deepest_member) {
  if (deepest_member >= Value::kMaxDepth) throw InputError("a value is nested more than {} deep", Value::kMaxDepth);
  return static_cast<int16_t>(deepest_member + 1);
}

}  // namespace

Value::Value(std::string text) : kind_(Kind::kString) {
  spend(text.size() + 2 * kStepCost);
  data_ = std::make_shared<std::string>(std::move(text));
}

Value::Value(List items, Kind kind) : kind_(kind) {
  spend(items.size() + 2, sizeof(Value));
  for (const Value& item : items) depth_ = std::max(depth_, item.depth_);
  depth_ = depth_above(depth_);
  data_ = std::make_shared<List>(std::move(items));
}

Value::Value(Dict entries) : kind_(Kind::kDict) {
  spend(entries.size() + 1, 2 * sizeof(Value));
  for (const auto& [key, value] : entries) depth_ = std::max({depth_, key.depth_, value.depth_});
  depth_ = depth_above(depth_);
  data_ = std::make_shared<Dict>(std::move(entries));
}

Value Value::undefined(std::string reason) {
  Value value(std::move(reason));
  value.kind_ = Kind::kUndefined;
  return value;
}

Value Value::markup(std::string text) {
  Value value(std::move(text));
  value.markup_ = true;
  return value;
}

bool Value::is_iterable() const {
  return is_undefined() || is_string() || is_array() || is_dict() || kind_ == Kind::kGenerator;
}

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !static_cast<const std::string*>(data_.get())->empty();
  if (is_array()) return !items().empty();
  if (is_dict()) return !entries().empty();
  return !is_absent();
}

const char* Value::type_name() const {
  static constexpr const char* kNames[] = {"Undefined", "NoneType", "bool",      "int",  "float",     "str",
                                           "list",      "tuple",    "generator", "dict", "Namespace", "function"};
  return kNames[static_cast<int>(kind_)];
}

const Value& Value::defined() const {
  if (!is_undefined()) return *this;
  throw InputError("{}", data_ ? *static_cast<const std::string*>(data_.get()) : "a value is missing");
}

void Value::refuse(std::string_view expected) const {
  throw InputError("expected {}, not a value of type {}", expected, defined().type_name());
}

int64_t Value::integer() const {
  if (!is_integer()) refuse("an integer");
  return std::get<int64_t>(scalar_);
}

double Value::number() const {
  if (!is_number()) refuse("a number");
  return is_integer() ? static_cast<double>(integer()) : std::get<double>(scalar_);
}

const std::string& Value::string() const {
  if (!is_string()) refuse("a string");
  const auto& text = *static_cast<const std::string*>(data_.get());
  spend(text.size());  // Whoever asks may read all of it.
  return text;
}

const List& Value::items() const {
  if (!is_array() && kind_ != Kind::kGenerator) refuse("a list");
  return *static_cast<const List*>(data_.get());
}

const Dict& Value::entries() const {
  if (!is_dict()) refuse("a mapping");
  return *static_cast<const Dict*>(data_.get());
}

Namespace& Value::space() const {
  if (kind_ != Kind::kNamespace) refuse("a namespace");
  return *std::get<Namespace*>(scalar_);
}

const Function& Value::function() const {
  if (kind_ != Kind::kFunction) refuse("something to call");
  return *std::get<const Function*>(scalar_);
}

bool operator==(const Value& left, const Value& right) {
  using enum Value::Kind;
  spend(kStepCost / 4);
  if (left.is_integer() && right.is_integer()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (left.kind() != right.kind()) return false;
  switch (left.kind()) {
    case kString:
      return left.string() == right.string();
    case kList:
    case kTuple:
      return left.items() == right.items();
    case kGenerator:
      return &left.items() == &right.items();
    case kDict:
      return left.entries().size() == right.entries().size() &&
             std::ranges::all_of(left.entries(), [&](const auto& entry) {
               const Value* other = find_entry(right.entries(), entry.first);
               return other != nullptr && *other == entry.second;
             });
    case kNamespace:
      return &left.space() == &right.space();
    case kFunction:
      return &left.function() == &right.function();
    default:
      return true;
  }
}

const Value* find_entry(const Dict& entries, const Value& key) {
  for (const auto& entry : entries) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

void set_entry(Dict& entries, const Value& key, Value value) {
  const auto found = std::ranges::find(entries, key, &Dict::value_type::first);
  if (found == entries.end()) {
    entries.emplace_back(key, std::move(value));
  } else {
    found->second = std::move(value);
  }
}

void Arguments::bind_into(std::span<const std::string_view> names, std::span<Value> values) const {
  if (positional.size() > names.size()) {
    throw InputError("expected at most {} arguments, not {}", names.size(), positional.size());
  }
  std::ranges::copy(positional, values.begin());
  for (const auto& [name, value] : keywords) {
    const size_t index = std::ranges::find(names, name.string()) - names.begin();
    if (index == names.size() || index < positional.size()) throw InputError("unexpected argument '{}'", name.string());
    values[index] = value;
  }
}

}  // namespace preftune::text::jinja
