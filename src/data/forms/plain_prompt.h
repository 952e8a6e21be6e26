// Joins a plain prompt with the columns that belong to it.
#pragma once

#include "data/column_mapping.h"
#include "data/forms/form.h"

namespace preftune::data {

// Appends a string, or each of a list of strings, after a blank line. Other values are left out.
void append_paragraphs(std::string& text, const nlohmann::ordered_json& more);
// The same, unless it is a string that the text holds already.
void append_missing(std::string& text, const nlohmann::ordered_json& more);

// The exchanges that LLaMA-Factory lists in "history", and then the question as the user's turn.
nlohmann::ordered_json behind_history(const nlohmann::ordered_json& record, const std::string& question);

// Whether the text bears the marks of a chat template, or of one such as Alpaca's.
bool is_formatted(std::string_view prompt);

// Gives a "prompt" string the input and the history that it lacks. Removes one that shows Alpaca's answer.
void complete_plain_prompt(nlohmann::ordered_json& record, const ColumnMapping& mapping, const FormTarget& target);

}  // namespace preftune::data
