// The values of one command's options. Each is checked as it is set, and remembers where it came from.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/entry.h"
#include "cli/option_table.h"
#include "cli/option_value.h"
#include "tensor/dtype.h"

namespace preftune::cli {

class Options {
 public:
  explicit Options(Command command) : command_(command) {}

  Command command() const { return command_; }

  // The option that `key` spells. Throws InputError, with the nearest name, if this command has none. `origin` says
  // where the key stands: "recipe.yaml, line 3".
  const Option& find(std::string_view key, std::string_view origin) const;

  // Replaces any earlier value. Throws InputError.
  void set(std::string_view key, const std::string& value, const std::string& origin);

  bool given(std::string_view name) const { return values_.contains(name); }
  bool changed(std::string_view name) const;       // Given, and not as its default.
  std::string text(std::string_view name) const;   // Empty if it is unset.
  std::string shown(std::string_view name) const;  // For a message or a record: a command loses its secrets.
  std::string required(std::string_view name) const;
  bool boolean(std::string_view name) const { return text(name) == "true"; }
  double number(std::string_view name) const;
  int64_t integer(std::string_view name) const { return static_cast<int64_t>(number(name)); }
  Entry entry(std::string_view name) const;  // A list or a tree has items, each with the option's origin.
  int64_t bytes(std::string_view name) const;
  std::optional<int64_t> integer_unless_auto(std::string_view name) const;
  std::optional<DType> dtype_unless_auto(std::string_view name) const;

  // Whether the chosen objective uses the option. True if none is chosen.
  bool applies(const Option& option) const;
  void refuse_those_of_other_objectives() const;  // All in one InputError.

  // Throws an InputError that quotes the option, its value and its origin, followed by `why`.
  [[noreturn]] void refuse(std::string_view name, std::string_view why) const;

  // For each training source, whether it has the split that is held out by default. Unset: nobody has looked yet.
  const std::optional<std::vector<bool>>& test_splits() const { return test_splits_; }
  void set_test_splits(std::vector<bool> found) { test_splits_ = std::move(found); }

 private:
  struct Value {
    std::string text;
    std::string origin;
  };

  std::string fallback(const Option& option) const;

  Command command_;
  std::map<std::string, Value, std::less<>> values_;
  std::optional<std::vector<bool>> test_splits_;
};

// The value of a key, without its secrets if it is a command.
std::string shown_value(std::string_view key, const std::string& value);

// Null if the command has no option of that name or spelling.
const Option* option_named(std::string_view key, Command command);

// Throws InputError for a key that the command lacks, with the nearest of its own and of `other_keys`.
[[noreturn]] void refuse_key(Command command, std::string_view key, std::string_view origin,
                             const std::vector<std::string>& other_keys = {});

// The objectives that use an option, each with its own default or none. "*" stands for the rest.
std::vector<std::pair<std::string, std::string>> objectives_of(const Option& option);
std::string users_of(const Option& option);  // "dpo, cpo"
bool is_used_by(const Option& option, std::string_view objective);

// The name that a misspelt `word` most likely means, or nothing.
std::optional<std::string> nearest_name(std::string_view word, const std::vector<std::string>& names);

}  // namespace preftune::cli
