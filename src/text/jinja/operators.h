// Python's operators, indexing and iteration on template values.
#pragma once

#include <cstdint>

#include "text/jinja/value.h"

namespace preftune::text::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

Value apply_operator(Operator op, const Value& left, const Value& right);
bool less(const Value& left, const Value& right);

// A stable sort of pairs by their first members.
void sort_by_first(Dict& pairs, bool descending);

// int(number)
Value truncate_number(const Value& number);

// These follow Jinja: an undefined value is empty, and a missing item is undefined.
size_t length(const Value& value);
List iterate(const Value& value);
Value get_item(const Value& container, const Value& key);
Value get_slice(const Value& sequence, const Value& start, const Value& stop, const Value& step);

// A mapping's (key, value) tuples.
List pairs_of(const Dict& entries);

}  // namespace preftune::text::jinja
