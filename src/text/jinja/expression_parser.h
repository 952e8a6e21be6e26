// Parses Jinja's expressions by recursive descent, and holds the cursor that the statement parser shares.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace preftune::text::jinja {

class ExpressionParser {
 protected:
  static constexpr int kMaxNesting = 200;

  // `line` follows the cursor.
  ExpressionParser(std::vector<Token> tokens, int& line) : tokens_(std::move(tokens)), line_(line) {}

  const Token& peek(size_t ahead = 0) const;
  const Token& take();
  // These match a name or a symbol.
  bool at(std::string_view text, size_t ahead = 0) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  const Token& expect(Token::Kind kind, std::string_view description);
  [[noreturn]] void refuse(std::string_view expected) const;

  Expression node(Expression::Kind kind, std::string name = "") const;
  Expression constant(Value value) const;
  Expression expression(bool with_conditional = true);
  Expression tuple_or_expression(bool with_conditional = true);
  Expression filter(Expression subject);
  Expression target();

  // How often a variable has been read so far.
  int varargs_reads_ = 0;
  int kwargs_reads_ = 0;
  int depth_ = 0;

 private:
  Expression logical(Expression::Kind kind);
  Expression negation();
  Expression comparison();
  Expression binary(size_t level);
  Expression unary();
  Expression primary();
  Expression number();
  Expression collection(Expression::Kind kind, std::string_view closer);
  Expression postfix(Expression subject);
  Expression subscript(Expression subject);
  Expression test(Expression subject);
  Expression with_arguments(Expression call);
  Expression wrap(Expression::Kind kind, Expression operand, std::string name = "") const;

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int& line_;
};

}  // namespace preftune::text::jinja
