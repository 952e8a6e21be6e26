#include "text/jinja/parser.h"

#include <initializer_list>
#include <utility>

#include "text/jinja/budget.h"
#include "text/jinja/expression_parser.h"

namespace preftune::text::jinja {
namespace {

using enum Statement::Kind;

class Parser : ExpressionParser {
 public:
  Parser(std::vector<Token> tokens, int& line) : ExpressionParser(std::move(tokens), line) {}

  // Parses up to the name of a tag in `ends`, or with none, to the end of the template.
  Body statements(std::initializer_list<std::string_view> ends) {
    const Nesting nesting(depth_, kMaxNesting);
    Body body;
    while (peek().kind != Token::Kind::kEnd) {
      const Token& token = take();
      if (token.kind == Token::Kind::kBlockBegin) {
        for (const std::string_view end : ends) {
          if (at(end)) return body;
        }
        body.push_back(tag());
        expect(Token::Kind::kBlockEnd, "%}");
      } else {
        const bool text = token.kind == Token::Kind::kText;
        body.emplace_back().expressions.push_back(text ? constant(token.text) : tuple_or_expression());
        if (!text) expect(Token::Kind::kPrintEnd, "}}");
      }
    }
    if (!std::empty(ends)) refuse(fmt::format("{{% {} %}}", *std::rbegin(ends)));
    return body;
  }

 private:
  // The rest of an opening tag, and the statements after it.
  Body block(std::initializer_list<std::string_view> ends) {
    accept(":");
    expect(Token::Kind::kBlockEnd, "%}");
    return statements(ends);
  }

  void add_last_block(Statement& statement, std::string_view end) {
    statement.bodies.push_back(block({end}));
    take();
  }

  Statement tag() {
    const std::string& name = expect(Token::Kind::kName, "the name of a tag").text;
    if (name == "if") return conditional();
    if (name == "for") return loop();
    if (name == "set") return assignment();
    if (name == "macro") return macro();
    if (name == "call") return call_block();
    if (name == "filter") return filter_block();
    if (name == "with") return with_block();
    if (name == "generation") return generation_block();
    if (name == "break" || name == "continue") {
      if (!in_loop_) throw InputError("'{}' is outside a loop", name);
      return {.kind = name == "break" ? kBreak : kContinue};
    }
    throw InputError("the tag '{}' is unknown, not supported or out of place", name);
  }

  Statement conditional() {
    Statement statement{.kind = kIf};
    do {
      statement.expressions.push_back(tuple_or_expression(false));
      statement.bodies.push_back(block({"elif", "else", "endif"}));
    } while (accept("elif"));
    if (take().text == "else") add_last_block(statement, "endif");
    return statement;
  }

  Statement loop() {
    Statement statement{.kind = kFor};
    statement.expressions.push_back(target());
    expect("in");
    statement.expressions.push_back(tuple_or_expression(false));
    if (accept("if")) statement.expressions.push_back(expression());
    if (accept("recursive")) throw InputError("recursive loops are not supported. Use a macro.");
    const bool was_in_loop = std::exchange(in_loop_, true);
    statement.bodies.push_back(block({"else", "endfor"}));
    in_loop_ = was_in_loop;
    if (take().text == "else") add_last_block(statement, "endfor");
    return statement;
  }

  Expression filters(Expression subject) {
    while (accept("|")) subject = filter(std::move(subject));
    return subject;
  }

  Statement assignment() {
    Statement statement{.kind = kSet};
    statement.expressions.push_back(target());
    if (accept("=")) {
      statement.expressions.push_back(tuple_or_expression());
    } else {
      statement.expressions.push_back(filters(node(Expression::Kind::kCaptured)));
      add_last_block(statement, "endset");
    }
    return statement;
  }

  Statement filter_block() {
    Statement statement{.kind = kFilter};
    statement.expressions.push_back(filters(filter(node(Expression::Kind::kCaptured))));
    add_last_block(statement, "endfilter");
    return statement;
  }

  Statement with_block() {
    Statement statement{.kind = kWith};
    while (peek().kind == Token::Kind::kName) {
      statement.expressions.push_back(target());
      expect("=");
      statement.expressions.push_back(expression());
      if (!accept(",")) break;
    }
    add_last_block(statement, "endwith");
    return statement;
  }

  Statement generation_block() {
    Statement statement{.kind = kGeneration};
    add_last_block(statement, "endgeneration");
    return statement;
  }

  std::vector<Parameter> parameters() {
    std::vector<Parameter> list;
    expect("(");
    while (!accept(")")) {
      list.push_back({expect(Token::Kind::kName, "the name of a parameter").text});
      if (accept("=")) list.back().fallback = expression();
      if (!at(")")) expect(",");
    }
    return list;
  }

  void add_callable_body(Statement& statement, std::string_view end) {
    const int varargs_before = varargs_reads_;
    const int kwargs_before = kwargs_reads_;
    const bool was_in_loop = std::exchange(in_loop_, false);
    add_last_block(statement, end);
    in_loop_ = was_in_loop;
    statement.takes_varargs = varargs_reads_ > varargs_before;
    statement.takes_kwargs = kwargs_reads_ > kwargs_before;
  }

  Statement macro() {
    Statement statement{.kind = kMacro};
    const std::string& name = expect(Token::Kind::kName, "the name of the macro").text;
    statement.expressions.push_back(node(Expression::Kind::kVariable, name));
    statement.parameters = parameters();
    add_callable_body(statement, "endmacro");
    return statement;
  }

  Statement call_block() {
    Statement statement{.kind = kCall};
    if (at("(")) statement.parameters = parameters();
    statement.expressions.push_back(expression());
    if (statement.expressions[0].kind != Expression::Kind::kCall) refuse("a call");
    add_callable_body(statement, "endcall");
    return statement;
  }

  bool in_loop_ = false;
};

}  // namespace

Body parse(std::string_view source, int& line) { return Parser(lex(source, line), line).statements({}); }

}  // namespace preftune::text::jinja
