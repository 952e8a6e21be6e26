// A sampled answer as JSON, for samples.jsonl and for answers_file.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "data/example.h"
#include "text/tokenizer.h"

namespace preftune::report {

// The tokens at a sample's start that are the rest of its prompt, because its group's episodes had different ones.
std::span<const int32_t> rest_of_prompt(const data::Completion& completion);

// Sets "completion", and of a rollout also "ended", its rewards, and an episode's "messages".
void add_sample_fields(nlohmann::ordered_json& line, const text::Tokenizer& tokenizer, const data::Example& row,
                       const data::Completion& completion, bool has_rewards);

// A row's columns and then an answer's fields. A column that has a field's name, such as a reference "completion", gets
// the prefix "row_".
nlohmann::ordered_json with_columns(const nlohmann::ordered_json& columns, const nlohmann::ordered_json& fields);

}  // namespace preftune::report
