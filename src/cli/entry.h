// One key with its value, from a recipe or a flag, and the ways to read it.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cli/yaml_value.h"

namespace preftune::cli {

struct Entry : YamlValue {
  bool is_flag = false;

  // A value inside this one, or in a file that it names.
  Entry part(const YamlValue& value) const { return {value, is_flag}; }

  // In lower case, with "true" and "false" for all their spellings. A list of one stands for its item.
  std::string word() const;
  // Whether it is empty, or one of `words`. Numbers are compared as numbers.
  bool is_any_of(std::string_view words) const;
  bool is_off() const { return is_any_of("false none 0"); }
  double positive_number() const;                    // Throws InputError.
  std::map<std::string, std::string> names() const;  // Throws InputError unless it is a map of single values.
  // A flag's text is read as YAML, or as "a=b,c=d".
  YamlValue tree() const;

  [[noreturn]] void refuse(std::string_view why) const;
  [[noreturn]] void refuse_feature(std::string_view feature) const;
};

// The item of a list of one, as which TRL writes some single values. Else the value itself.
const YamlValue& single(const YamlValue& value);
const YamlValue& single(YamlValue&& value) = delete;

// What an option that takes a list makes of the value, whether that has items or is one text.
std::vector<std::string> list_items(const YamlValue& value);

// `list` is words with spaces between, of which "wandb_*" stands for all that begin so.
bool is_listed(std::string_view list, std::string_view word);

}  // namespace preftune::cli
