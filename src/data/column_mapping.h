// How the columns of a data set that has names of its own become ours.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::data {

struct ColumnMapping {
  // By our name, the data set's column. "question.full_text" and "chosen.-1.content" reach inside one.
  std::map<std::string, std::string> columns;
  // By our name, a text in which "{name}" stands for a column, whether ours or the data set's.
  std::map<std::string, std::string> formats;
  std::string prompt_without_input;  // The format of "prompt" where a row's "input" is missing or empty.
  // What a message calls its role and its content. Empty: the usual names.
  std::string role_field;
  std::string content_field;
  std::map<std::string, std::string> roles;  // By the data set's name for a role, ours.
  bool as_messages = false;  // A prompt and answers that are strings become turns, and go through the chat template.
  bool drop_system_message = false;
  std::vector<std::string> selected;  // The only columns of the data set that are read. Empty: all.

  bool operator==(const ColumnMapping&) const = default;

  // completion=chosen also serves a form whose pairs have other columns.
  bool trains_chosen() const { return columns.contains("completion") && columns.at("completion") == "chosen"; }
};

// Differs between any two mappings.
std::string describe(const ColumnMapping& mapping);

[[noreturn]] void refuse_missing_column(const nlohmann::ordered_json& record, std::string_view theirs,
                                        std::string_view ours);

// Selects the record's columns, and adds those of the mapping. Throws InputError, which does not name the place.
void map_columns(nlohmann::ordered_json& record, const ColumnMapping& mapping);

}  // namespace preftune::data
