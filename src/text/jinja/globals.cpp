// The global functions: Jinja's own, and the two that transformers adds.
#include <ctime>

#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/template_clock.h"

namespace preftune::text::jinja {
namespace {

Value range(const Arguments& arguments) {
  constexpr size_t kMaxLength = 100'000;  // As in Jinja's sandbox.
  const auto [first, second, third] = arguments.bind("start", "stop", "step");
  const bool from_zero = arguments.positional.size() == 1;
  const int64_t stop = (from_zero ? first : second).integer();
  const int64_t step = third.or_else(1).integer();
  if (step == 0) throw InputError("a range's step cannot be zero");
  List items;
  for (int64_t i = from_zero ? 0 : first.integer(); step > 0 ? i < stop : i > stop;) {
    if (items.size() == kMaxLength) throw InputError("a range may have at most {} items", kMaxLength);
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value(std::move(items));
}

// dict(mapping or pairs, **keywords)
Dict gather_entries(const Arguments& arguments) {
  const auto [source] = Arguments{arguments.positional}.bind("source");
  Dict entries;
  for (const Value& pair : source.is_dict() ? pairs_of(source.entries()) : iterate(source)) {
    if (length(pair) != 2) pair.refuse("a key and a value");
    set_entry(entries, get_item(pair, 0), get_item(pair, 1));
  }
  for (const auto& [key, value] : arguments.keywords) set_entry(entries, key, value);
  return entries;
}

Value raise_exception(const Arguments& arguments) { throw InputError("{}", to_text(arguments.bind("message")[0])); }

Value strftime_now(const Arguments& arguments) {
  const std::string format = arguments.bind("format")[0].string() + " ";  // So that a result of 0 means failure.
  if (format.find('\0') != std::string::npos) throw InputError("a date's format cannot hold a null character");
  const std::time_t now = template_time();
  std::tm local{};
  require(localtime_r(&now, &local) != nullptr, "the clock gives a date");
  char text[1024];
  spend(sizeof text);
  const size_t size = std::strftime(text, sizeof text, format.c_str(), &local);
  if (size == 0) throw InputError("the date is longer than {} bytes", sizeof text);
  return std::string_view(text, size - 1);
}

Value make_joiner(const Arguments& arguments, Heap& heap) {
  const Value separator = arguments.bind("sep")[0].or_else(", ");
  return heap.make_function([separator, used = false](const Arguments& none) mutable {
    none.bind();
    return std::exchange(used, true) ? separator : "";
  });
}

}  // namespace

Value Heap::make_namespace(Dict attributes) {
  spend(attributes.size() + 1, 2 * sizeof(Value));
  return Value(&namespaces_.emplace_back(Namespace{std::move(attributes)}));
}

Value Heap::make_function(Function function) {
  spend(16 * kStepCost);  // With what it captures.
  return Value(&functions_.emplace_back(std::move(function)));
}

Value find_global(std::string_view name, Heap& heap) {
  if (name == "range") return heap.make_function(range);
  if (name == "raise_exception") return heap.make_function(raise_exception);
  if (name == "strftime_now") return heap.make_function(strftime_now);
  if (name == "dict") return heap.make_function([](const Arguments& given) { return Value(gather_entries(given)); });
  if (name == "joiner") return heap.make_function([&heap](const Arguments& given) { return make_joiner(given, heap); });
  if (name == "namespace") {
    return heap.make_function([&heap](const Arguments& given) { return heap.make_namespace(gather_entries(given)); });
  }
  return Value::undefined(fmt::format("'{}' is undefined", name));
}

}  // namespace preftune::text::jinja
