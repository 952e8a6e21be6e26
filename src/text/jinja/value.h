// The values of a template, which behave as Python's do. All but namespaces are immutable, so copies share their data.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace preftune::text::jinja {

class Value;
struct Arguments;

using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;  // In the order of insertion.

// The rendering owns these two, and values only point to them. So no cycle can leak, or make a destructor recurse.
using Function = std::function<Value(const Arguments&)>;
struct Namespace {
  Dict attributes;
};

class Value {
 public:
  // A generator is what `map` and `select` give: it has no length or index, and is true even if it is empty.
  enum class Kind {
    kUndefined,
    kNone,
    kBool,
    kInt,
    kFloat,
    kString,
    kList,
    kTuple,
    kGenerator,
    kDict,
    kNamespace,
    kFunction
  };
  static constexpr int kMaxDepth = 128;

  Value() = default;
  Value(std::nullptr_t) : kind_(Kind::kNone) {}
  template <std::integral Integer>
  Value(Integer number)
      : kind_(std::same_as<Integer, bool> ? Kind::kBool : Kind::kInt), scalar_(static_cast<int64_t>(number)) {}
  Value(double number) : kind_(Kind::kFloat), scalar_(number) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  explicit Value(List items, Kind kind = Kind::kList);
  explicit Value(Dict entries);
  explicit Value(Namespace* space) : kind_(Kind::kNamespace), scalar_(space) {}
  explicit Value(const Function* function) : kind_(Kind::kFunction), scalar_(function) {}

  // `reason` is the message if the value is used where an undefined one cannot be.
  static Value undefined(std::string reason);

  // A string marked as safe in HTML. What is added to it gets escaped.
  static Value markup(std::string text);

  Kind kind() const { return kind_; }
  bool is_undefined() const { return kind_ == Kind::kUndefined; }
  bool is_none() const { return kind_ == Kind::kNone; }
  bool is_absent() const { return is_undefined() || is_none(); }
  bool is_integer() const { return kind_ == Kind::kInt || kind_ == Kind::kBool; }
  bool is_number() const { return is_integer() || kind_ == Kind::kFloat; }
  bool is_string() const { return kind_ == Kind::kString; }
  bool is_markup() const { return markup_; }
  bool is_array() const { return kind_ == Kind::kList || kind_ == Kind::kTuple; }
  bool is_dict() const { return kind_ == Kind::kDict; }
  bool is_iterable() const;
  bool truthy() const;
  const char* type_name() const;

  // Each throws InputError if the value is of another kind.
  int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const List& items() const;
  const Dict& entries() const;
  Namespace& space() const;
  const Function& function() const;

  Value or_else(const Value& fallback) const { return is_undefined() ? fallback : *this; }
  const Value& defined() const;
  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  Kind kind_ = Kind::kUndefined;
  bool markup_ = false;
  int16_t depth_ = 0;  // Of nested containers. It bounds every recursion over a value.
  std::variant<int64_t, double, Namespace*, const Function*> scalar_;
  std::shared_ptr<const void> data_;  // A std::string, a List or a Dict, as `kind_` says.
};

bool operator==(const Value& left, const Value& right);

const Value* find_entry(const Dict& entries, const Value& key);
void set_entry(Dict& entries, const Value& key, Value value);

struct Arguments {
  List positional;
  Dict keywords;

  // The values of the parameters with these names. Those not given are undefined.
  template <class... Names>
  std::array<Value, sizeof...(Names)> bind(const Names&... names) const {
    std::array<Value, sizeof...(Names)> values;
    bind_into(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }

 private:
  void bind_into(std::span<const std::string_view> names, std::span<Value> values) const;
};

}  // namespace preftune::text::jinja
