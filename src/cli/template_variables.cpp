#include "cli/template_variables.h"

#include <nlohmann/json.hpp>

#include "base/ascii.h"

namespace preftune::cli {
namespace {

using Json = nlohmann::ordered_json;

Json as_json(const YamlValue& value) {
  if (value.is_null()) return nullptr;
  if (value.is_scalar()) {
    const Json spelt = Json::parse(lower_case(value.text), nullptr, /*allow_exceptions=*/false);
    return spelt.is_boolean() || spelt.is_number() ? spelt : Json(value.text);
  }
  Json items = value.is_map() ? Json::object() : Json::array();
  for (const YamlValue& item : value.items) {
    value.is_map() ? void(items[item.key] = as_json(item)) : items.push_back(as_json(item));
  }
  return items;
}

}  // namespace

std::string template_variables(const Options& options) {
  const Entry given = options.entry("chat_template_kwargs");
  if (given.is_empty()) return "";
  if (!given.is_map())
    options.refuse("chat_template_kwargs", "where a map such as {enable_thinking: false} is needed.");
  return as_json(given).dump();
}

}  // namespace preftune::cli
