// The filters, tests, methods and global functions that a chat template may use.
#pragma once

#include <deque>
#include <string_view>

#include "text/jinja/value.h"

namespace preftune::text::jinja {

// Owns the namespaces and functions that one rendering makes.
class Heap {
 public:
  Value make_namespace(Dict attributes);
  Value make_function(Function function);

 private:
  std::deque<Namespace> namespaces_;
  std::deque<Function> functions_;
};

// These throw InputError on an unknown name. As in Jinja, that may be in a branch that is never taken.
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

using Method = Value (*)(const Value& self, const Arguments& arguments);

// The subject of a filter or method that takes no arguments.
inline Value alone(const Value& subject, const Arguments& arguments) {
  arguments.bind();
  return subject;
}

// Null if the value has no such method.
Method find_method(const Value& self, std::string_view name);

// Undefined if there is no such function.
Value find_global(std::string_view name, Heap& heap);

}  // namespace preftune::text::jinja
