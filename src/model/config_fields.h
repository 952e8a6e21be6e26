// Typed access to an object of config.json. A wrong value is refused by its key.
#pragma once

#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <type_traits>

#include "base/error.h"

namespace preftune::model {

// A null value, or a null key, counts as absent.
class ConfigFields {
 public:
  ConfigFields(const nlohmann::json& object, const std::string& origin) : object_(object), origin_(origin) {}

  bool has(const char* key) const { return key != nullptr && object_.contains(key) && !object_[key].is_null(); }
  const nlohmann::json& raw(const char* key) const { return object_[key]; }

  // For a window or a cap, which an explicit null switches off.
  template <class T>
  T get_or_zero(const char* key, T fallback) const {
    return object_.contains(key) && !has(key) ? 0 : get<T>(key, fallback);
  }

  // The first of two spellings that is there.
  const char* either(const char* key, const char* other) const { return has(key) ? key : other; }

  ConfigFields nested(const char* key) const {
    static const nlohmann::json empty = nlohmann::json::object();
    if (has(key) && !object_[key].is_object()) refuse(key, "an object");
    return {has(key) ? object_[key] : empty, origin_};
  }

  // Numbers must be positive. With no fallback the key is required.
  template <class T>
  T get(const char* key, const std::optional<T>& fallback = std::nullopt) const {
    if (!has(key)) {
      if (fallback) return *fallback;
      throw InputError("{}: \"{}\" is missing. Restore the model's own config.json.", origin_, key);
    }
    const nlohmann::json& value = object_[key];
    if constexpr (std::is_same_v<T, bool>) {
      if (!value.is_boolean()) refuse(key, "true or false");
    } else if constexpr (std::is_same_v<T, std::string>) {
      if (!value.is_string()) refuse(key, "a string");
    } else if constexpr (std::is_integral_v<T>) {
      if (!value.is_number_integer() || value <= 0 || value > std::numeric_limits<int32_t>::max()) {
        refuse(key, "a positive whole number");
      }
    } else if (!value.is_number() || value <= 0) {
      refuse(key, "a positive number");
    }
    return value.get<T>();
  }

  [[noreturn]] void refuse(const char* key, std::string_view wanted) const {
    throw InputError("{}: \"{}\" is {:.80}, but must be {}.", origin_, key, object_.value(key, nlohmann::json()).dump(),
                     wanted);
  }

 private:
  const nlohmann::json& object_;
  const std::string& origin_;
};

}  // namespace preftune::model
