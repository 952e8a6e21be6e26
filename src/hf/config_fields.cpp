#include "hf/config_fields.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "base/error.h"

namespace preftune::hf {
namespace {

const nlohmann::json& no_fields() {
  static const nlohmann::json empty = nlohmann::json::object();
  return empty;
}

}  // namespace

bool ConfigFields::has(const char* key) const { return !raw(key).is_null(); }
bool ConfigFields::is_given(const char* key) const { return object_->contains(key) && !is_null(key); }
bool ConfigFields::is_null(const char* key) const { return object_->contains(key) && object_->at(key).is_null(); }
bool ConfigFields::is_zero(const char* key) const { return raw(key) == 0; }

const nlohmann::json& ConfigFields::raw(const char* key) const {
  static const nlohmann::json null;
  if (is_given(key)) return object_->at(key);
  return defaults_->contains(key) ? defaults_->at(key) : null;
}

ConfigFields ConfigFields::nested(const char* key) const {
  if (has(key) && !raw(key).is_object()) refuse(key, "an object");
  return {has(key) ? raw(key) : no_fields(), no_fields(), *origin_};
}

template <class T>
T ConfigFields::get(const char* key, const std::optional<T>& fallback) const {
  if (!has(key)) {
    if (fallback) return *fallback;
    throw InputError("{}: \"{}\" is missing. Restore the model's own config.json.", *origin_, key);
  }
  const nlohmann::json& value = raw(key);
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

template bool ConfigFields::get(const char*, const std::optional<bool>&) const;
template int ConfigFields::get(const char*, const std::optional<int>&) const;
template int64_t ConfigFields::get(const char*, const std::optional<int64_t>&) const;
template float ConfigFields::get(const char*, const std::optional<float>&) const;
template double ConfigFields::get(const char*, const std::optional<double>&) const;
template std::string ConfigFields::get(const char*, const std::optional<std::string>&) const;

std::vector<int64_t> ConfigFields::whole_numbers(const char* key) const {
  if (!has(key)) return {};
  if (!raw(key).is_array() || !std::ranges::all_of(raw(key), &nlohmann::json::is_number_unsigned))
    refuse(key, "a list of whole numbers");
  return raw(key).get<std::vector<int64_t>>();
}

void ConfigFields::refuse(const char* key, std::string_view wanted) const {
  throw InputError("{}: \"{}\" is {:.80}, but must be {}.", *origin_, key, raw(key).dump(), wanted);
}

}  // namespace preftune::hf
