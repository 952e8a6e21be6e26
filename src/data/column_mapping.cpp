#include "data/column_mapping.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/number_text.h"
#include "data/cells.h"
#include "data/columns.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;

// A list's items are numbered from 0, or from -1 at its end.
const Json* member(const Json& value, std::string_view name) {
  if (!value.is_array()) return find_column(value, name);
  int64_t index = exact_number<int64_t>(name).value_or(std::ssize(value));
  if (index < 0) index += std::ssize(value);
  return index >= 0 && index < std::ssize(value) ? &value[index] : nullptr;
}

// A name may itself hold dots, as those of a flattened table do.
std::optional<Json> value_at(const Json& value, std::string_view path) {
  if (value.is_string()) return value_at(structure_in(value), path);
  if (const Json* whole = member(value, path)) return std::make_optional<Json>(*whole);
  const size_t dot = path.find('.');
  const Json* outer = dot == std::string_view::npos ? nullptr : member(value, path.substr(0, dot));
  return outer == nullptr ? std::nullopt : value_at(*outer, path.substr(dot + 1));
}

std::string text_at(const Json& record, std::string_view path, const std::string& target) {
  const std::optional<Json> value = value_at(record, path);
  if (!value && path != "system") {
    throw InputError(R"("{}", which the format of "{}" names, is missing ({}))", path, target, list_columns(record));
  }
  if (!value || value->is_null()) return "";
  if (value->is_structured()) {
    throw InputError(R"("{}", which the format of "{}" names, is of type {}, where text is needed)", path, target,
                     value->type_name());
  }
  return value->is_string() ? value->get<std::string>() : value->dump();
}

// As in Python, a doubled brace stands for itself.
std::string fill(std::string_view format, const Json& record, const std::string& target) {
  std::string text;
  while (!format.empty()) {
    const size_t close = format.starts_with('{') ? format.find('}') : std::string_view::npos;
    const bool doubled = format.starts_with("{{") || format.starts_with("}}");
    if (doubled || close == std::string_view::npos) {
      text += format.front();
      format.remove_prefix(doubled ? 2 : 1);
    } else {
      text += text_at(record, format.substr(1, close - 1), target);
      format.remove_prefix(close + 1);
    }
  }
  return text;
}

void select_columns(Json& record, const std::vector<std::string>& names) {
  Json selected = Json::object();
  for (const std::string& name : names) {
    const Json* value = find_column(record, name);
    if (value == nullptr) throw InputError(R"("{}", a selected column, is missing ({}))", name, list_columns(record));
    selected[name] = *value;
  }
  record = std::move(selected);
}

bool is_system_message(const Json& message, const ColumnMapping& mapping) {
  if (!message.is_object()) return false;
  for (const std::string& field : {mapping.role_field, std::string("role"), std::string("from")}) {
    const Json& role = column(message, field);
    if (!role.is_string()) continue;
    const auto& name = role.get_ref<const std::string&>();
    return same_word(mapping.roles.contains(name) ? mapping.roles.at(name) : name, "system");
  }
  return false;
}

// From the start of each conversation, also of one that a table holds as text.
void drop_system_message(Json& record, const ColumnMapping& mapping) {
  for (const std::string_view name : {"system", "system_prompt"}) {
    if (Json* system = find_column(record, name)) *system = "";
  }
  for (Json& value : record) {
    Json messages = value.is_string() ? structure_in(value) : value;
    if (!messages.is_array() || messages.empty() || !is_system_message(messages.front(), mapping)) continue;
    messages.erase(0);
    value = std::move(messages);
  }
}

}  // namespace

std::string describe(const ColumnMapping& mapping) {
  return Json::array({mapping.columns, mapping.formats, mapping.role_field, mapping.content_field, mapping.roles,
                      mapping.prompt_without_input, mapping.as_messages, mapping.drop_system_message, mapping.selected})
      .dump(-1, ' ', false, Json::error_handler_t::replace);
}

void refuse_missing_column(const Json& record, std::string_view theirs, std::string_view ours) {
  throw InputError(R"("{}", which is mapped to "{}", is missing ({}))", theirs, ours, list_columns(record));
}

void map_columns(Json& record, const ColumnMapping& mapping) {
  if (!mapping.selected.empty()) select_columns(record, mapping.selected);
  // All are read before any is written, so two columns may change places.
  std::map<std::string, Json> values;
  const auto write = [&] {
    for (auto& [name, value] : values) record[name] = std::move(value);
    values.clear();
  };
  for (const auto& [ours, theirs] : mapping.columns) {
    std::optional<Json> value = value_at(record, theirs);
    if (!value && ours == "completion" && mapping.trains_chosen()) continue;
    if (!value) refuse_missing_column(record, theirs, ours);
    values[ours] = std::move(*value);
  }
  write();
  if (mapping.drop_system_message) drop_system_message(record, mapping);
  std::map<std::string, std::string> formats = mapping.formats;
  if (!mapping.prompt_without_input.empty() && is_blank(column(record, "input"))) {
    formats["prompt"] = mapping.prompt_without_input;
  }
  for (const auto& [ours, format] : formats) values[ours] = fill(format, record, ours);
  write();
}

}  // namespace preftune::data
