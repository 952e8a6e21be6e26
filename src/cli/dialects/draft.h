// A command's options while they are gathered from a recipe's keys and from flags. No value is checked until it is
// read, so a flag can put right what a recipe asks for.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cli/dialects/dialect.h"
#include "cli/entry.h"
#include "cli/faults.h"
#include "cli/options.h"

namespace preftune::cli {

class Draft {
 public:
  struct Setting {
    YamlValue value;  // Null unsets the option.
    Entry source;
    Force force = Force::kDefault;
  };

  // `entries` holds no key twice.
  Draft(Command command, std::vector<Entry> entries, Faults& faults)
      : command_(command), entries_(std::move(entries)), faults_(faults) {}

  // For work after whose refusal the rest of the recipe can still be judged.
  Faults& faults() const { return faults_; }

  Command command() const { return command_; }
  const std::vector<Entry>& entries() const { return entries_; }
  const Entry& entry(std::string_view key) const;  // Null if there is none.

  // Has no effect if a stronger key has set the option. Throws InputError if the recipe states it twice.
  void set(const Entry& source, std::string_view option, YamlValue value, Force force);
  void set(const Entry& source, std::string_view option, std::string text, Force force = Force::kImplied);
  // `assignments` is like "objective=cpo loss_type=simpo".
  void set_all(const Entry& source, std::string_view assignments, Force force = Force::kImplied);

  const std::map<std::string, Setting, std::less<>>& settings() const { return settings_; }
  const YamlValue& value(std::string_view option) const;  // Null if it is unset.
  bool has(std::string_view option) const { return !value(option).is_null(); }
  bool by_flag(std::string_view option) const;
  bool by_recipe(std::string_view option) const { return has(option) && !by_flag(option); }
  bool changes(std::string_view option) const;   // It is set, and not to our default.
  double number(std::string_view option) const;  // Or its default.

  void replace(std::string_view option, YamlValue value);
  // Unsets those of the options that no flag has set. Returns the keys that had changed them, joined by commas.
  std::string drop(std::string_view options);

  void list_as_unused(const std::string& keys);
  void note(std::string text) { notes_.push_back(std::move(text)); }
  void announce() const;

  // A bad value is left out, and goes to faults().
  Options options() const;

 private:
  void copy_to(Options& options, const std::string& name) const;

  Command command_;
  std::vector<Entry> entries_;
  Faults& faults_;
  std::map<std::string, Setting, std::less<>> settings_;
  std::vector<std::string> unused_;
  std::vector<std::string> notes_;
};

}  // namespace preftune::cli
