#include "data/columns.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "data/cells.h"

namespace preftune::data {

using Json = nlohmann::ordered_json;

namespace {

const Json& needed_column(const Json& row, std::string_view name) {
  if (const Json* const found = find_column(row, name)) return *found;
  throw InputError("\"{}\" is missing ({})", name, list_columns(row));
}

bool is_dialogue(const Json& value) { return value.is_array() && value.size() > 1; }

}  // namespace

const Json* find_column(const Json& row, std::string_view name) {
  if (!row.is_object() || name.empty()) return nullptr;
  const auto& columns = row.get_ref<const Json::object_t&>();
  for (const auto& [key, value] : columns) {
    if (key == name) return &value;
  }
  const Json* found = nullptr;
  for (const auto& [key, value] : columns) {
    if (!same_word(key, name)) continue;
    if (found != nullptr) throw InputError("two columns could be \"{}\" ({})", name, list_columns(row));
    found = &value;
  }
  return found;
}

Json* find_column(Json& row, std::string_view name) { return const_cast<Json*>(find_column(std::as_const(row), name)); }

const Json& column(const Json& row, std::string_view name) {
  static const Json absent;
  const Json* const found = find_column(row, name);
  return found == nullptr ? absent : *found;
}

bool has_column(const Json& row, std::string_view name) { return !column(row, name).is_null(); }

std::string list_columns(const Json& row) {
  std::string names;
  for (const auto& item : row.items()) names += (names.empty() ? "" : ", ") + item.key();
  return "the row has " + (names.empty() ? "no columns" : names);
}

void check_text(const Json& value, const std::string& title) {
  if (value.is_string()) return;
  if (!value.is_array()) {
    throw InputError("{} is of type {}, where a string or a list of messages is needed", title, value.type_name());
  }
  if (value.empty()) throw InputError("{} has no messages", title);
  for (size_t i = 0; i < value.size(); ++i) {
    const Json& message = value[i];
    if (!message.contains("role") || !message["role"].is_string()) {
      throw InputError("message {} of {} has no \"role\"", i + 1, title);
    }
    if (!has_column(message, "content") && !has_column(message, "tool_calls") &&
        !has_column(message, "function_call")) {
      throw InputError("message {} of {} has no \"content\"", i + 1, title);
    }
  }
}

const Json& text_column(const Json& row, std::string_view name) {
  const Json& value = needed_column(row, name);
  check_text(value, fmt::format("\"{}\"", name));
  return value;
}

double number_column(const Json& row, std::string_view name) {
  const Json& value = needed_column(row, name);
  if (const std::optional<double> number = number_in(value)) return *number;
  throw InputError("\"{}\" is {}, where a number is needed", name, describe_value(value));
}

std::string describe_value(const Json& value) {
  if (value.is_structured() || value.is_null()) return fmt::format("of type {}", value.type_name());
  return fmt::format("the {} {:.40}", value.type_name(), value.dump(-1, ' ', true, Json::error_handler_t::replace));
}

std::string_view replies_column(const Json& row) {
  for (const std::string_view name : {"replies", "responses", "completions", "answers"}) {
    if (has_column(row, name)) return name;
  }
  return "";
}

std::string_view whole_text_column(const Json& row, std::string_view text_field) {
  if (!text_field.empty()) return text_field;
  if (has_column(row, "prompt") && has_column(row, "completion")) return "";
  if (has_column(row, "messages")) return "messages";
  return has_column(row, "text") ? "text" : "";
}

bool suits(const Json& row, RowShape shape, std::string_view text_field) {
  const bool pair = has_column(row, "chosen") || has_column(row, "rejected");
  switch (shape) {
    case RowShape::kPair:
      return pair;
    case RowShape::kRanking:
      return pair || !replies_column(row).empty();
    case RowShape::kUnpaired:
      return pair || (has_column(row, "completion") && has_column(row, "label")) ||
             (is_dialogue(column(row, "messages")) && label_in(column(row, "label")).has_value());
    case RowShape::kCompletion:
      return !whole_text_column(row, text_field).empty() || has_column(row, "completion");
    case RowShape::kPrompt:
      return has_column(row, "prompt") || is_dialogue(column(row, "chosen")) || column(row, "messages").is_array();
  }
  return false;
}

std::optional<RowShape> shape_of(const Json& row, std::string_view text_field) {
  using enum RowShape;
  if (!text_field.empty() && has_column(row, text_field)) return kCompletion;
  for (const RowShape shape : {kPair, kRanking, kUnpaired, kCompletion, kPrompt}) {
    if (suits(row, shape, "")) return shape;
  }
  return std::nullopt;
}

}  // namespace preftune::data
