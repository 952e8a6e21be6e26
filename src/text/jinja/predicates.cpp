// Jinja's tests, as in `x is defined`.
#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace preftune::text::jinja {
namespace {

using enum Value::Kind;

Value modulo(const Value& value, const Value& divisor) { return apply_operator(Operator::kModulo, value, divisor); }

bool text_is(const Value& value, std::string_view method) {
  const Value text = to_text(value);
  return find_method(text, method)(text, {}).truthy();
}

constexpr std::pair<std::string_view, bool (*)(const Value&)> kProperties[] = {
    {"boolean", [](const Value& x) { return x.kind() == kBool; }},
    {"callable", [](const Value& x) { return x.kind() == kFunction || x.is_undefined(); }},
    {"defined", [](const Value& x) { return !x.is_undefined(); }},
    {"escaped", [](const Value& x) { return x.is_markup(); }},
    {"even", [](const Value& x) { return modulo(x, 2) == 0; }},
    {"false", [](const Value& x) { return x.kind() == kBool && !x.truthy(); }},
    {"float", [](const Value& x) { return x.kind() == kFloat; }},
    {"integer", [](const Value& x) { return x.kind() == kInt; }},
    {"iterable", [](const Value& x) { return x.is_iterable(); }},
    {"lower", [](const Value& x) { return text_is(x, "islower"); }},
    {"mapping", [](const Value& x) { return x.is_dict(); }},
    {"none", [](const Value& x) { return x.is_none(); }},
    {"number", [](const Value& x) { return x.is_number(); }},
    {"odd", [](const Value& x) { return modulo(x, 2) == 1; }},
    {"sequence", [](const Value& x) { return x.is_iterable() && x.kind() != kGenerator; }},
    {"string", [](const Value& x) { return x.is_string(); }},
    {"true", [](const Value& x) { return x.kind() == kBool && x.truthy(); }},
    {"undefined", [](const Value& x) { return x.is_undefined(); }},
    {"upper", [](const Value& x) { return text_is(x, "isupper"); }},
};

constexpr std::pair<std::string_view, Operator> kRelations[] = {
    {"==", Operator::kEqual},
    {"eq", Operator::kEqual},
    {"equalto", Operator::kEqual},
    {"!=", Operator::kNotEqual},
    {"ne", Operator::kNotEqual},
    {"<", Operator::kLess},
    {"lt", Operator::kLess},
    {"lessthan", Operator::kLess},
    {"<=", Operator::kLessOrEqual},
    {"le", Operator::kLessOrEqual},
    {">", Operator::kGreater},
    {"gt", Operator::kGreater},
    {"greaterthan", Operator::kGreater},
    {">=", Operator::kGreaterOrEqual},
    {"ge", Operator::kGreaterOrEqual},
    {"in", Operator::kIn},
};

}  // namespace

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  for (const auto& [property, holds] : kProperties) {
    if (name != property) continue;
    arguments.bind();
    return holds(subject);
  }
  const auto other = [&] {
    if (arguments.positional.empty() && arguments.keywords.empty())
      throw InputError("the test '{}' needs a value", name);
    return arguments.bind(name == "divisibleby" ? "num" : name == "in" ? "seq" : "other")[0];
  };
  for (const auto& [relation, op] : kRelations) {
    if (name == relation) return apply_operator(op, subject, other()).truthy();
  }
  if (name == "divisibleby") return modulo(subject, other()) == 0;
  if (name == "sameas") return subject.kind() == other().kind() && subject == other();
  throw InputError("the test '{}' is unknown or not supported", name);
}

}  // namespace preftune::text::jinja
