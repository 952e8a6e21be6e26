// The syntax tree of a template.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace preftune::text::jinja {

struct Expression {
  // Each comment lists the operands.
  enum class Kind {
    kConstant,
    kVariable,
    kCaptured,     // The text of the enclosing set or filter block.
    kList,         // items...
    kTuple,        // items...
    kDict,         // key, value, key, value...
    kAttribute,    // object; the name is in `constant`
    kItem,         // container, key
    kSlice,        // sequence, start, stop, step
    kCall,         // function, arguments...
    kFilter,       // subject, arguments...
    kTest,         // subject, arguments...
    kKeyword,      // value; an argument whose name is in `constant`
    kSpread,       // list; *arguments
    kSpreadNamed,  // mapping; **arguments
    kBinary,       // left, right
    kComparison,   // a, b, c...; as in a < b <= c
    kNot,          // operand
    kAnd,          // left, right
    kOr,           // left, right
    kConditional,  // value, condition, alternative
  };

  Kind kind = Kind::kConstant;
  int line = 0;
  int height = 0;    // The parser bounds it, since walking and destroying the tree recurse.
  std::string name;  // Of a variable, a filter or a test.
  Value constant;
  std::vector<Operator> operators;  // Between the operands.
  std::vector<Expression> operands;
};

struct Statement;
using Body = std::vector<Statement>;

struct Parameter {
  std::string name;
  std::optional<Expression> fallback;
};

struct Statement {
  // Each comment lists the expressions, then the bodies.
  enum class Kind {
    kPrint,       // value
    kIf,          // conditions...; a body for each, and perhaps one for else
    kFor,         // target, items, perhaps a condition; the loop, else
    kSet,         // target, value; a body if it is a block
    kFilter,      // value; body
    kGeneration,  // body, which prints the assistant's text
    kWith,        // target, value, target, value...; body
    kMacro,       // target; body
    kCall,        // call; the body of `caller`
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kPrint;
  std::vector<Expression> expressions;
  std::vector<Body> bodies;
  std::vector<Parameter> parameters;  // Of a macro or a call block.
  bool takes_varargs = false;         // Whether its body mentions `varargs`,
  bool takes_kwargs = false;          // or `kwargs`.
};

}  // namespace preftune::text::jinja
