// Typed access to an object of config.json, with a family's defaults behind it. A wrong value is refused by its key.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::hf {

// A null value counts as absent, except in get_or_zero() and is_null().
class ConfigFields {
 public:
  // All three must outlive it. `origin` names the file in messages.
  ConfigFields(const nlohmann::json& object, const nlohmann::json& defaults, const std::string& origin)
      : object_(&object), defaults_(&defaults), origin_(&origin) {}

  bool has(const char* key) const;       // In the file or in the defaults.
  bool is_given(const char* key) const;  // In the file.
  bool is_null(const char* key) const;   // In the file.
  const nlohmann::json& raw(const char* key) const;
  const std::string& origin() const { return *origin_; }

  // The first of two spellings that the file has, or else `other`.
  const char* either(const char* key, const char* other) const { return is_given(key) ? key : other; }

  // An absent object is an empty one. The defaults apply only where the file lacks the whole object.
  ConfigFields nested(const char* key) const;
  ConfigFields with_defaults(const nlohmann::json& defaults) const { return {*object_, defaults, *origin_}; }

  // T is bool, int, int64_t, float, double or std::string. Numbers must be positive. Without a default or a fallback
  // the key is required.
  template <class T>
  T get(const char* key, const std::optional<T>& fallback = std::nullopt) const;

  // For a number that null, 0 or its absence switches off, such as a window or a cap.
  template <class T>
  T get_or_zero(const char* key) const {
    return is_null(key) || !has(key) || is_zero(key) ? T{0} : get<T>(key);
  }

  // A list of whole numbers from 0. Empty if it is absent.
  std::vector<int64_t> whole_numbers(const char* key) const;

  // Throws InputError: "KEY is VALUE, but must be `wanted`."
  [[noreturn]] void refuse(const char* key, std::string_view wanted) const;

 private:
  bool is_zero(const char* key) const;

  const nlohmann::json* object_;
  const nlohmann::json* defaults_;
  const std::string* origin_;
};

}  // namespace preftune::hf
