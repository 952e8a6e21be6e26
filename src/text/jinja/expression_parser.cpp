#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "text/jinja/budget.h"

namespace preftune::text::jinja {
namespace {

using enum Expression::Kind;

struct Spelling {
  std::string_view text;
  Operator op;
  size_t level;  // Higher levels bind tighter. All associate to the left.
};

constexpr size_t kComparisonLevel = 0;
constexpr size_t kTightestLevel = 4;
constexpr Spelling kSpellings[] = {
    {"==", Operator::kEqual, 0},       {"!=", Operator::kNotEqual, 0}, {"<", Operator::kLess, 0},
    {"<=", Operator::kLessOrEqual, 0}, {">", Operator::kGreater, 0},   {">=", Operator::kGreaterOrEqual, 0},
    {"in", Operator::kIn, 0},          {"+", Operator::kAdd, 1},       {"-", Operator::kSubtract, 1},
    {"~", Operator::kConcatenate, 2},  {"*", Operator::kMultiply, 3},  {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3}, {"%", Operator::kModulo, 3},    {"**", Operator::kPower, 4},
};

std::optional<Operator> operator_of(const Token& token, size_t level) {
  if (token.kind != Token::Kind::kSymbol && token.kind != Token::Kind::kName) return std::nullopt;
  for (const Spelling& spelling : kSpellings) {
    if (spelling.level == level && spelling.text == token.text) return spelling.op;
  }
  return std::nullopt;
}

void attach(Expression& parent, Expression operand) {
  constexpr int kMaxHeight = 500;
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxHeight) throw InputError("an expression nests too deeply");
  parent.operands.push_back(std::move(operand));
}

}  // namespace

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::take() {
  const Token& token = peek();
  ++position_;
  line_ = token.line;
  return token;
}

bool ExpressionParser::at(std::string_view text, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) && token.text == text;
}

bool ExpressionParser::accept(std::string_view text) {
  if (!at(text)) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) refuse(fmt::format("'{}'", text));
}

const Token& ExpressionParser::expect(Token::Kind kind, std::string_view description) {
  if (peek().kind != kind) refuse(description);
  return take();
}

void ExpressionParser::refuse(std::string_view expected) const {
  line_ = peek().line;
  if (peek().kind == Token::Kind::kEnd) throw InputError("expected {} before the end of the template", expected);
  throw InputError("expected {}, not '{}'", expected, peek().text);
}

Expression ExpressionParser::node(Expression::Kind kind, std::string name) const {
  return {.kind = kind, .line = line_, .name = std::move(name)};
}

Expression ExpressionParser::constant(Value value) const {
  return {.kind = kConstant, .line = line_, .constant = std::move(value)};
}

Expression ExpressionParser::wrap(Expression::Kind kind, Expression operand, std::string name) const {
  Expression parent = node(kind, std::move(name));
  attach(parent, std::move(operand));
  return parent;
}

Expression ExpressionParser::tuple_or_expression(bool with_conditional) {
  Expression first = expression(with_conditional);
  if (!at(",")) return first;
  Expression tuple = wrap(kTuple, std::move(first));
  while (accept(",") && !at(")") && peek().kind != Token::Kind::kBlockEnd && peek().kind != Token::Kind::kPrintEnd) {
    attach(tuple, expression(with_conditional));
  }
  return tuple;
}

Expression ExpressionParser::target() {
  const Nesting nesting(depth_, kMaxNesting);
  Expression tuple = node(kTuple);
  bool comma = false;
  do {
    if (accept("(")) {
      attach(tuple, target());
      expect(")");
    } else {
      Expression variable = node(kVariable, expect(Token::Kind::kName, "a name to assign to").text);
      if (accept(".")) {
        variable = wrap(kAttribute, std::move(variable));
        variable.constant = expect(Token::Kind::kName, "an attribute").text;
      }
      attach(tuple, std::move(variable));
    }
    comma = comma || at(",");
  } while (accept(",") && !at(")") && !at("in") && !at("="));
  if (comma) return tuple;
  return std::move(tuple.operands[0]);
}

Expression ExpressionParser::expression(bool with_conditional) {
  const Nesting nesting(depth_, kMaxNesting);
  Expression result = logical(kOr);
  while (with_conditional && accept("if")) {
    result = wrap(kConditional, std::move(result));
    attach(result, logical(kOr));
    attach(result, accept("else") ? expression() : constant(Value::undefined("an inline if has no else")));
  }
  return result;
}

Expression ExpressionParser::logical(Expression::Kind kind) {
  const auto operand = [&] { return kind == kOr ? logical(kAnd) : negation(); };
  Expression result = operand();
  while (accept(kind == kOr ? "or" : "and")) {
    result = wrap(kind, std::move(result));
    attach(result, operand());
  }
  return result;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(depth_, kMaxNesting);
  return wrap(kNot, negation());
}

Expression ExpressionParser::comparison() {
  Expression chain = wrap(kComparison, binary(kComparisonLevel + 1));
  while (true) {
    const bool negated = at("in", 1) && accept("not");
    const std::optional<Operator> op = operator_of(peek(), kComparisonLevel);
    if (!op) break;
    take();
    chain.operators.push_back(negated ? Operator::kNotIn : *op);
    attach(chain, binary(kComparisonLevel + 1));
  }
  if (!chain.operators.empty()) return chain;
  return std::move(chain.operands[0]);
}

Expression ExpressionParser::binary(size_t level) {
  if (level > kTightestLevel) {
    Expression result = unary();
    while (at("|") || at("is") || at("(")) {
      if (accept("|")) {
        result = filter(std::move(result));
      } else {
        result = accept("is") ? test(std::move(result)) : with_arguments(wrap(kCall, std::move(result)));
      }
    }
    return result;
  }
  Expression result = binary(level + 1);
  while (const std::optional<Operator> op = operator_of(peek(), level)) {
    take();
    result = wrap(kBinary, std::move(result));
    result.operators = {*op};
    attach(result, binary(level + 1));
  }
  return result;
}

Expression ExpressionParser::unary() {
  const Nesting nesting(depth_, kMaxNesting);
  if (!at("-") && !at("+")) return postfix(primary());
  const Operator sign = take().text == "-" ? Operator::kSubtract : Operator::kAdd;
  Expression result = wrap(kBinary, constant(0));
  result.operators = {sign};
  attach(result, unary());
  return result;
}

Expression ExpressionParser::primary() {
  if (peek().kind == Token::Kind::kInteger || peek().kind == Token::Kind::kFloat) return number();
  if (peek().kind == Token::Kind::kString) {
    std::string text;
    while (peek().kind == Token::Kind::kString) text += take().text;
    return constant(std::move(text));
  }
  if (accept("[")) return collection(kList, "]");
  if (accept("{")) return collection(kDict, "}");
  if (accept("(")) {
    Expression inside = at(")") ? node(kTuple) : tuple_or_expression();
    expect(")");
    return inside;
  }
  const std::string& name = expect(Token::Kind::kName, "an expression").text;
  if (name == "true" || name == "True") return constant(true);
  if (name == "false" || name == "False") return constant(false);
  if (name == "none" || name == "None") return constant(nullptr);
  if (name == "varargs") ++varargs_reads_;
  if (name == "kwargs") ++kwargs_reads_;
  return node(kVariable, name);
}

Expression ExpressionParser::number() {
  const Token& token = take();
  std::string digits = token.text;
  std::erase(digits, '_');
  const char* end = digits.data() + digits.size();
  const auto checked = [&](std::from_chars_result status, const auto& parsed) {
    if (status.ec != std::errc() || status.ptr != end) throw InputError("cannot read the number {}", token.text);
    return constant(parsed);
  };
  if (double real = 0; token.kind == Token::Kind::kFloat)
    return checked(std::from_chars(digits.data(), end, real), real);
  const int prefix = digits.size() > 2 ? std::tolower(static_cast<uint8_t>(digits[1])) : 0;
  const int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
  int64_t whole = 0;
  return checked(std::from_chars(digits.data() + (base == 10 ? 0 : 2), end, whole, base), whole);
}

Expression ExpressionParser::collection(Expression::Kind kind, std::string_view closer) {
  Expression result = node(kind);
  while (!accept(closer)) {
    attach(result, expression());
    if (kind == kDict) {
      expect(":");
      attach(result, expression());
    }
    if (!at(closer)) expect(",");
  }
  return result;
}

Expression ExpressionParser::postfix(Expression subject) {
  while (true) {
    if (at("(")) {
      subject = with_arguments(wrap(kCall, std::move(subject)));
    } else if (accept("[")) {
      subject = subscript(std::move(subject));
    } else if (!accept(".")) {
      return subject;
    } else if (peek().kind == Token::Kind::kInteger) {
      subject = wrap(kItem, std::move(subject));
      attach(subject, number());
    } else {
      subject = wrap(kAttribute, std::move(subject));
      subject.constant = expect(Token::Kind::kName, "an attribute").text;
    }
  }
}

Expression ExpressionParser::subscript(Expression subject) {
  Expression result = wrap(kItem, std::move(subject));
  attach(result, at(":") ? constant(nullptr) : tuple_or_expression());
  if (at(":")) {
    result.kind = kSlice;
    for (int bound = 0; bound < 2; ++bound) {
      attach(result, accept(":") && !at(":") && !at("]") ? expression() : constant(nullptr));
    }
  }
  expect("]");
  return result;
}

Expression ExpressionParser::filter(Expression subject) {
  Expression result = wrap(kFilter, std::move(subject), expect(Token::Kind::kName, "the name of a filter").text);
  if (!at("(")) return result;
  return with_arguments(std::move(result));
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  Expression result = wrap(kTest, std::move(subject), expect(Token::Kind::kName, "the name of a test").text);
  const Token::Kind next = peek().kind;
  const bool value_follows = next == Token::Kind::kName || next == Token::Kind::kString ||
                             next == Token::Kind::kInteger || next == Token::Kind::kFloat || at("[") || at("{");
  if (at("(")) {
    result = with_arguments(std::move(result));
  } else if (value_follows && !at("else") && !at("or") && !at("and")) {
    attach(result, postfix(primary()));
  }
  if (!negated) return result;
  return wrap(kNot, std::move(result));
}

Expression ExpressionParser::with_arguments(Expression call) {
  expect("(");
  while (!accept(")")) {
    if (at("*") || at("**")) {
      const Expression::Kind kind = take().text == "*" ? kSpread : kSpreadNamed;
      attach(call, wrap(kind, expression()));
    } else if (peek().kind == Token::Kind::kName && at("=", 1)) {
      const Value name = take().text;
      take();
      attach(call, wrap(kKeyword, expression()));
      call.operands.back().constant = name;
    } else {
      attach(call, expression());
    }
    if (!at(")")) expect(",");
  }
  return call;
}

}  // namespace preftune::text::jinja
