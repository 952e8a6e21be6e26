// YAML, and so JSON, as a plain tree in which each value knows its place. Aliases and merge keys are already resolved.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::cli {

struct YamlValue {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::string text;
  std::vector<YamlValue> items;
  std::string key;     // Under which it stands in a map.
  std::string origin;  // "recipe.yaml, line 3"
  int line = 0;
  bool quoted = false;
  bool anchored = false;

  static YamlValue scalar(std::string text) { return {.kind = Kind::kScalar, .text = std::move(text)}; }

  bool is_null() const { return kind == Kind::kNull; }
  bool is_scalar() const { return kind == Kind::kScalar; }
  bool is_list() const { return kind == Kind::kList; }
  bool is_map() const { return kind == Kind::kMap; }
  bool is_empty() const { return text.empty() && items.empty(); }

  // A null value if there is no such key.
  const YamlValue& operator[](std::string_view name) const;
  // Makes this a map, and adds or replaces an entry.
  void put(std::string name, YamlValue value);
  void erase(std::string_view name);

  // A list's items, else the value alone, or nothing for null.
  std::vector<YamlValue> as_list() const;

  // On one line, in a form that parse_yaml() reads back.
  std::string flow_text() const;
};

// These throw InputError for bad YAML, a duplicate key, a second document, or a text that is past the limits.
YamlValue read_yaml(const std::filesystem::path& file);
YamlValue parse_yaml(const std::string& text, const std::string& origin);

}  // namespace preftune::cli
