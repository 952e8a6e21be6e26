#include "text/jinja/evaluator.h"

#include <map>
#include <memory>

#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace preftune::text::jinja {
namespace {

// Each pass of a loop, each macro call and each block but `if` has a scope, so what is set there stays there.
struct Scope {
  std::shared_ptr<Scope> parent;
  std::map<std::string_view, Value> variables;
};
using ScopePtr = std::shared_ptr<Scope>;

// No template can spell this name.
constexpr std::string_view kCapturedText = "captured text";

ScopePtr scope_within(const ScopePtr& parent) {
  spend(4 * kStepCost);
  return std::make_shared<Scope>(Scope{parent});
}

Value describe_pass(const List& items, size_t index, const Value& cycle) {
  thread_local const List kNames = {"index0",    "first",  "last",     "index",    "revindex",
                                    "revindex0", "length", "previtem", "nextitem", "cycle"};
  const size_t count = items.size();
  const Value before = index > 0 ? items[index - 1] : Value::undefined("there is no previous item");
  const Value after = index + 1 < count ? items[index + 1] : Value::undefined("there is no next item");
  const Value values[] = {
      index, index == 0, index + 1 == count, index + 1, count - index, count - index - 1, count, before, after, cycle};
  Dict entries;
  entries.reserve(kNames.size());
  for (size_t i = 0; i < kNames.size(); ++i) entries.emplace_back(kNames[i], values[i]);
  return Value(std::move(entries));
}

class Evaluator {
 public:
  enum class Flow { kNext, kBreak, kContinue };

  Evaluator(int& line, const std::string& result, std::vector<Range>* generated)
      : line_(line), result_(result), generated_(generated) {}

  Flow run(const Body& body, const ScopePtr& scope, std::string& out) {
    const Nesting nesting(depth_, kMaxDepth);
    for (const Statement& statement : body) {
      spend(kStepCost);
      if (const Flow flow = execute(statement, scope, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

 private:
  // A level takes about a kilobyte of stack.
  static constexpr int kMaxDepth = 1000;

  Flow execute(const Statement& statement, const ScopePtr& scope, std::string& out) {
    using enum Statement::Kind;
    const std::vector<Expression>& parts = statement.expressions;
    switch (statement.kind) {
      case kPrint:
        append(out, to_text(value_of(parts[0], scope)));
        break;
      case kIf:
        for (size_t i = 0; i < statement.bodies.size(); ++i) {
          if (i == parts.size() || value_of(parts[i], scope).truthy()) return run(statement.bodies[i], scope, out);
        }
        break;
      case kFor:
        return loop(statement, scope, out);
      case kSet:
        if (!statement.bodies.empty()) return capture(statement, scope, out);
        assign(parts[0], value_of(parts[1], scope), scope);
        break;
      case kFilter:
        return capture(statement, scope, out);
      case kGeneration:
        return generation(statement, scope, out);
      case kWith: {
        const ScopePtr inner = scope_within(scope);
        for (size_t i = 0; i < parts.size(); i += 2) assign(parts[i], value_of(parts[i + 1], scope), inner);
        return run(statement.bodies[0], inner, out);
      }
      case kMacro:
        assign(parts[0], make_macro(statement, scope), scope);
        break;
      case kCall: {
        Arguments arguments = arguments_of(parts[0], scope);
        set_entry(arguments.keywords, "caller", make_macro(statement, scope));
        append(out, to_text(value_of(parts[0].operands[0], scope).function()(arguments)));
        break;
      }
      case kBreak:
        return Flow::kBreak;
      case kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Flow generation(const Statement& statement, const ScopePtr& scope, std::string& out) {
    const int64_t begin = std::ssize(out);
    const Flow flow = run(statement.bodies[0], scope_within(scope), out);
    if (generated_ == nullptr) return flow;
    if (&out != &result_) {
      throw InputError(
          "a generation block inside a macro, set or filter block marks no place in the text. Move it out");
    }
    generated_->push_back({begin, std::ssize(out)});
    return flow;
  }

  // A set block or a filter block.
  Flow capture(const Statement& statement, const ScopePtr& scope, std::string& out) {
    const ScopePtr inner = scope_within(scope);
    std::string text;
    if (const Flow flow = run(statement.bodies[0], inner, text); flow != Flow::kNext) return flow;
    inner->variables[kCapturedText] = std::move(text);
    const Value value = value_of(statement.expressions.back(), inner);
    if (statement.kind == Statement::Kind::kSet) {
      assign(statement.expressions[0], value, scope);
    } else {
      append(out, to_text(value));
    }
    return Flow::kNext;
  }

  Flow loop(const Statement& statement, const ScopePtr& scope, std::string& out) {
    const std::vector<Expression>& parts = statement.expressions;
    const auto scope_for = [&](const Value& item) {
      ScopePtr inner = scope_within(scope);
      assign(parts[0], item, inner);
      return inner;
    };
    List items = iterate(value_of(parts[1], scope));
    if (parts.size() > 2) {
      std::erase_if(items, [&](const Value& item) { return !value_of(parts[2], scope_for(item)).truthy(); });
    }
    const auto index = std::make_shared<size_t>(0);
    const Value cycle = heap_.make_function([index](const Arguments& choices) {
      if (choices.positional.empty()) throw InputError("loop.cycle needs values");
      return choices.positional[*index % choices.positional.size()];
    });
    bool finished_a_pass = false;  // Jinja runs `else` unless some pass reaches the end of the body.
    for (; *index < items.size(); ++*index) {
      const ScopePtr inner = scope_for(items[*index]);
      inner->variables["loop"] = describe_pass(items, *index, cycle);
      const Flow flow = run(statement.bodies[0], inner, out);
      if (flow == Flow::kBreak) break;
      if (flow == Flow::kNext) finished_a_pass = true;
    }
    if (finished_a_pass || statement.bodies.size() == 1) return Flow::kNext;
    return run(statement.bodies[1], scope_within(scope), out);
  }

  void assign(const Expression& target, const Value& value, const ScopePtr& scope) {
    spend(2 * kStepCost + target.name.size());
    if (target.kind == Expression::Kind::kVariable) {
      scope->variables[target.name] = value;
    } else if (target.kind == Expression::Kind::kAttribute) {
      set_entry(value_of(target.operands[0], scope).space().attributes, target.constant, value);
    } else {
      const List items = iterate(value);
      if (items.size() != target.operands.size()) {
        throw InputError("cannot unpack {} values into {} names", items.size(), target.operands.size());
      }
      for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
    }
  }

  Value make_macro(const Statement& macro, const ScopePtr& scope) {
    return heap_.make_function([this, &macro, scope](const Arguments& arguments) -> Value {
      std::string text;
      run(macro.bodies[0], bind_parameters(macro, arguments, scope), text);
      return text;
    });
  }

  ScopePtr bind_parameters(const Statement& macro, Arguments given, const ScopePtr& definition) {
    ScopePtr scope = scope_within(definition);
    const auto take_keyword = [&](const Value& name) -> std::optional<Value> {
      const Value* found = find_entry(given.keywords, name);
      if (found == nullptr) return std::nullopt;
      Value value = *found;
      std::erase_if(given.keywords, [&](const auto& entry) { return entry.first == name; });
      return value;
    };
    size_t used = 0;
    for (const Parameter& parameter : macro.parameters) {
      spend(2 * kStepCost + parameter.name.size());
      std::optional<Value> value =
          used < given.positional.size() ? given.positional[used++] : take_keyword(parameter.name);
      if (!value && parameter.fallback) value = value_of(*parameter.fallback, scope);
      scope->variables[parameter.name] = value ? *value : Value::undefined("no value for '" + parameter.name + "'");
    }
    if (const std::optional<Value> caller = take_keyword("caller")) scope->variables["caller"] = *caller;
    given.positional.erase(given.positional.begin(), given.positional.begin() + static_cast<ptrdiff_t>(used));
    if (macro.takes_varargs)
      scope->variables["varargs"] = Value(std::exchange(given.positional, {}), Value::Kind::kTuple);
    if (macro.takes_kwargs) scope->variables["kwargs"] = Value(std::exchange(given.keywords, {}));
    if (!given.positional.empty()) throw InputError("the macro takes at most {} arguments", macro.parameters.size());
    given.bind();
    return scope;
  }

  // All operands but the first are arguments.
  Arguments arguments_of(const Expression& call, const ScopePtr& scope) {
    using enum Expression::Kind;
    Arguments arguments;
    for (const Expression& argument : std::span(call.operands).subspan(1)) {
      const Value value = value_of(argument, scope);
      if (argument.kind == kKeyword) {
        set_entry(arguments.keywords, argument.constant, value);
      } else if (argument.kind == kSpreadNamed) {
        for (const auto& [name, member] : value.entries()) set_entry(arguments.keywords, name, member);
      } else if (argument.kind == kSpread) {
        for (const Value& item : iterate(value)) arguments.positional.push_back(item);
      } else {
        arguments.positional.push_back(value);
      }
    }
    line_ = call.line;
    return arguments;
  }

  Value look_up(std::string_view name, const Scope* scope) {
    for (; scope != nullptr; scope = scope->parent.get()) {
      spend(name.size());
      if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
    }
    return find_global(name, heap_);
  }

  // In Jinja, a.b prefers a method to an item, and a['b'] an item to a method.
  Value member_of(const Value& object, const Value& key, bool prefer_method) {
    const Method method = key.is_string() ? find_method(object, key.string()) : nullptr;
    if (method == nullptr || !prefer_method) {
      Value item = get_item(object, key);
      if (method == nullptr || !item.is_undefined()) return item;
    }
    return heap_.make_function([method, object](const Arguments& arguments) { return method(object, arguments); });
  }

  List values_of(const Expression& parent, const ScopePtr& scope) {
    List values;
    values.reserve(parent.operands.size());
    for (const Expression& operand : parent.operands) values.push_back(value_of(operand, scope));
    line_ = parent.line;
    return values;
  }

  // The expressions that need all their operands.
  Value combine(const Expression& expression, List values) {
    using enum Expression::Kind;
    switch (expression.kind) {
      case kList:
        return Value(std::move(values));
      case kTuple:
        return Value(std::move(values), Value::Kind::kTuple);
      case kDict: {
        Dict entries;
        for (size_t i = 0; i < values.size(); i += 2) set_entry(entries, values[i], values[i + 1]);
        return Value(std::move(entries));
      }
      case kAttribute:
        return member_of(values[0], expression.constant, true);
      case kItem:
        return member_of(values[0], values[1], false);
      case kSlice:
        return get_slice(values[0], values[1], values[2], values[3]);
      case kBinary:
        return apply_operator(expression.operators[0], values[0], values[1]);
      case kNot:
        return !values[0].truthy();
      default:  // A keyword or a spread argument.
        return values[0];
    }
  }

  bool compare(const Expression& chain, const ScopePtr& scope) {
    Value left = value_of(chain.operands[0], scope);
    for (size_t i = 0; i < chain.operators.size(); ++i) {
      Value right = value_of(chain.operands[i + 1], scope);
      if (!apply_operator(chain.operators[i], left, right).truthy()) return false;
      left = std::move(right);
    }
    return true;
  }

  Value call(const Expression& expression, const ScopePtr& scope) {
    const Value subject = value_of(expression.operands[0], scope);
    const Arguments arguments = arguments_of(expression, scope);
    if (expression.kind == Expression::Kind::kFilter) return apply_filter(expression.name, subject, arguments);
    if (expression.kind == Expression::Kind::kTest) return apply_test(expression.name, subject, arguments);
    return subject.function()(arguments);
  }

  Value value_of(const Expression& expression, const ScopePtr& scope) {
    using enum Expression::Kind;
    const Nesting nesting(depth_, kMaxDepth);
    line_ = expression.line;
    spend(kStepCost);
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
      case kConstant:
        return expression.constant;
      case kVariable:
        return look_up(expression.name, scope.get());
      case kCaptured:
        return look_up(kCapturedText, scope.get());
      case kCall:
      case kFilter:
      case kTest:
        return call(expression, scope);
      case kComparison:
        return compare(expression, scope);
      case kAnd:
      case kOr: {
        Value left = value_of(operands[0], scope);
        if (left.truthy() == (expression.kind == kOr)) return left;
        return value_of(operands[1], scope);
      }
      case kConditional:
        return value_of(operands[value_of(operands[1], scope).truthy() ? 0 : 2], scope);
      default:
        return combine(expression, values_of(expression, scope));
    }
  }

  Heap heap_;
  int depth_ = 0;
  int& line_;
  const std::string& result_;
  std::vector<Range>* generated_;
};

}  // namespace

std::string evaluate(const Body& body, const Dict& variables, int& line, std::vector<Range>* generated) {
  const ScopePtr scope = scope_within(nullptr);
  for (const auto& [name, value] : variables) scope->variables[name.string()] = value;
  std::string out;
  Evaluator(line, out, generated).run(body, scope, out);
  return out;
}

}  // namespace preftune::text::jinja
