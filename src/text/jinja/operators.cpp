#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "text/jinja/budget.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace preftune::text::jinja {
namespace {

using enum Operator;

[[noreturn]] void refuse_operands(const char* verb, const Value& left, const Value& right) {
  const char* first = left.defined().type_name();
  throw InputError("cannot {} values of types {} and {}", verb, first, right.defined().type_name());
}

// Python's integers have no bounds. Ours have 64 bits, and say so.
void check_overflow(bool overflowed) {
  if (overflowed) throw InputError("an integer does not fit in 64 bits");
}

int64_t integer_arithmetic(Operator op, int64_t left, int64_t right) {
  int64_t result = 1;
  if (op == kAdd) check_overflow(__builtin_add_overflow(left, right, &result));
  if (op == kSubtract) check_overflow(__builtin_sub_overflow(left, right, &result));
  if (op == kMultiply) check_overflow(__builtin_mul_overflow(left, right, &result));
  if (op == kFloorDivide || op == kModulo) {
    if (right == -1) return op == kModulo ? 0 : integer_arithmetic(kSubtract, 0, left);
    const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
    result = op == kModulo ? left % right + (rounded_up ? right : 0) : left / right - (rounded_up ? 1 : 0);
  }
  for (; op == kPower && right > 0; right /= 2) {
    if (right % 2 == 1) result = integer_arithmetic(kMultiply, result, left);
    if (right > 1) left = integer_arithmetic(kMultiply, left, left);
  }
  return result;
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) refuse_operands(op == kAdd ? "add" : "compute with", left, right);
  const double a = left.number();
  const double b = right.number();
  const bool divides = op == kDivide || op == kFloorDivide || op == kModulo;
  if ((divides && b == 0) || (op == kPower && a == 0 && b < 0)) throw InputError("division by zero");
  if (left.is_integer() && right.is_integer() && op != kDivide && (op != kPower || b >= 0)) {
    return integer_arithmetic(op, left.integer(), right.integer());
  }
  if (op == kAdd) return a + b;
  if (op == kSubtract) return a - b;
  if (op == kMultiply) return a * b;
  if (op == kDivide) return a / b;
  if (op == kPower) return std::pow(a, b);
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == kModulo ? remainder : std::round((a - remainder) / b);
}

Value add(const Value& left, const Value& right) {
  if (left.is_string() && right.is_string()) {
    if (!left.is_markup() && !right.is_markup()) return left.string() + right.string();
    const auto safe = [](const Value& text) { return text.is_markup() ? text.string() : escape_html(text.string()); };
    return Value::markup(safe(left) + safe(right));
  }
  if (!left.is_array() || left.kind() != right.kind()) return arithmetic(kAdd, left, right);
  List items = iterate(left);
  items.insert(items.end(), right.items().begin(), right.items().end());
  return Value(std::move(items), left.kind());
}

Value multiply(const Value& left, const Value& right) {
  if (left.is_integer() && (right.is_string() || right.is_array())) return multiply(right, left);
  if (left.is_string()) return repeat(left.string(), right.integer());
  if (!left.is_array()) return arithmetic(kMultiply, left, right);
  const int64_t times = right.integer() < 0 || left.items().empty() ? 0 : right.integer();
  spend(times, 2 * left.items().size() * sizeof(Value));
  List items;
  for (int64_t i = 0; i < times; ++i) items.insert(items.end(), left.items().begin(), left.items().end());
  return Value(std::move(items), left.kind());
}

bool contains(const Value& container, const Value& item) {
  if (container.is_undefined()) return false;
  if (container.is_string()) return find_first(container.string(), item.string()) != std::string::npos;
  if (container.is_dict()) return find_entry(container.entries(), item) != nullptr;
  return std::ranges::find(container.items(), item) != container.items().end();
}

// The byte offset of each character, and then the text's size.
std::vector<size_t> character_offsets(std::string_view text) {
  spend(text.size(), sizeof(size_t));
  std::vector<size_t> offsets;
  for (size_t at = 0; at < text.size(); next_character(text, at)) offsets.push_back(at);
  offsets.push_back(text.size());
  return offsets;
}

}  // namespace

Value apply_operator(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case kAdd:
      return add(left, right);
    case kMultiply:
      return multiply(left, right);
    case kModulo:
      return left.is_string() ? format_percent(left.string(), right) : arithmetic(op, left, right);
    case kConcatenate:
      return to_text(left) + to_text(right);
    case kEqual:
      return left == right;
    case kNotEqual:
      return left != right;
    case kLess:
      return less(left, right);
    case kLessOrEqual:
      return less(left, right) || left == right;
    case kGreater:
      return less(right, left);
    case kGreaterOrEqual:
      return less(right, left) || left == right;
    case kIn:
      return contains(right, left);
    case kNotIn:
      return !contains(right, left);
    default:
      return arithmetic(op, left, right);
  }
}

bool less(const Value& left, const Value& right) {
  spend(kStepCost);
  if (left.is_integer() && right.is_integer()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.number() < right.number();
  if (left.is_string() && right.is_string()) return left.string() < right.string();
  if (!left.is_array() || left.kind() != right.kind()) refuse_operands("order", left, right);
  const auto [a, b] = std::ranges::mismatch(left.items(), right.items());
  return b != right.items().end() && (a == left.items().end() || less(*a, *b));
}

// A tree keeps equal keys in their order, and stays in bounds when a NaN makes the comparisons inconsistent.
void sort_by_first(Dict& pairs, bool descending) {
  const auto before = [descending](const Value& a, const Value& b) { return descending ? less(b, a) : less(a, b); };
  const std::multimap<Value, Value, decltype(before)> sorted(pairs.begin(), pairs.end(), before);
  pairs.assign(sorted.begin(), sorted.end());
}

Value truncate_number(const Value& number) {
  if (number.is_integer()) return number.integer();
  check_overflow(!(std::abs(number.number()) < 0x1p63));
  return static_cast<int64_t>(number.number());
}

size_t length(const Value& value) {
  if (value.is_undefined()) return 0;
  if (value.is_string()) return count_characters(value.string());
  if (value.is_dict()) return value.entries().size();
  if (!value.is_array()) value.refuse("something with a length");
  return value.items().size();
}

List iterate(const Value& value) {
  if (!value.is_iterable()) value.refuse("something to loop over");
  spend(value.kind() == Value::Kind::kGenerator ? value.items().size() : length(value), sizeof(Value));
  List items;
  if (value.is_string()) {
    const std::string_view text = value.string();
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
      next_character(text, end);
      items.emplace_back(text.substr(begin, end - begin));
    }
  } else if (value.is_dict()) {
    for (const auto& entry : value.entries()) items.push_back(entry.first);
  } else if (!value.is_undefined()) {
    items = value.items();
  }
  return items;
}

Value get_item(const Value& container, const Value& key) {
  if (container.defined().is_dict() || container.kind() == Value::Kind::kNamespace) {
    const Dict& entries = container.is_dict() ? container.entries() : container.space().attributes;
    if (const Value* found = find_entry(entries, key)) return *found;
  } else if (key.is_integer() && (container.is_array() || container.is_string())) {
    const auto size = static_cast<int64_t>(length(container));
    const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
    if (index >= 0 && index < size) {
      return container.is_array() ? container.items()[index] : get_slice(container, index, index + 1, 1);
    }
  }
  return Value::undefined(fmt::format("the {} has no {}", container.type_name(), to_repr(key)));
}

Value get_slice(const Value& sequence, const Value& start, const Value& stop, const Value& step) {
  if (!sequence.is_array() && !sequence.is_string()) sequence.refuse("a list or a string to slice");
  const auto size = static_cast<int64_t>(length(sequence));
  const int64_t stride = step.is_none() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) throw InputError("a slice's step cannot be zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto bound = [&](const Value& index, int64_t absent) {
    return index.is_none() ? absent : std::clamp(index.integer() + (index.integer() < 0 ? size : 0), low, high);
  };
  const int64_t first = bound(start, stride > 0 ? low : high);
  const int64_t end = bound(stop, stride > 0 ? high : low);
  const auto inside = [&](int64_t index) { return stride > 0 ? index < end : index > end; };
  if (sequence.is_array()) {
    List items;
    for (int64_t i = first; inside(i); i += stride) items.push_back(sequence.items()[i]);
    return Value(std::move(items), sequence.kind());
  }
  const std::string& text = sequence.string();
  const std::vector<size_t> offsets = character_offsets(text);
  std::string result;
  for (int64_t i = first; inside(i); i += stride) result.append(text, offsets[i], offsets[i + 1] - offsets[i]);
  return result;
}

List pairs_of(const Dict& entries) {
  List pairs;
  for (const auto& [key, value] : entries) pairs.emplace_back(List{key, value}, Value::Kind::kTuple);
  return pairs;
}

}  // namespace preftune::text::jinja
