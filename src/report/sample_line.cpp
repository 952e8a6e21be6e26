#include "report/sample_line.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "data/conversation.h"
#include "generate/completion_text.h"

namespace preftune::report {

std::span<const int32_t> rest_of_prompt(const data::Completion& completion) {
  return std::span(completion.tokens)
      .first(std::ranges::find(completion.loss_mask, true) - completion.loss_mask.begin());
}

void add_sample_fields(nlohmann::ordered_json& line, const text::Tokenizer& tokenizer, const data::Example& row,
                       const data::Completion& completion, bool has_rewards) {
  line["completion"] = generate::completion_text(tokenizer, row.prompt, completion.tokens);
  if (!completion.rollout) return;
  const data::Rollout& sample = *completion.rollout;
  if (sample.episode.turns > 0) {
    line["completion"] = sample.episode.answer;
    line["messages"] = data::transcript_of(sample.episode);
  }
  line["ended"] = sample.ended;
  if (has_rewards) line["reward"] = sample.reward;
  if (!sample.named_rewards.empty()) line["rewards"] = sample.named_rewards;
  if (!sample.logged_columns.empty()) line["extra"] = nlohmann::ordered_json::parse(sample.logged_columns);
}

nlohmann::ordered_json with_columns(const nlohmann::ordered_json& columns, const nlohmann::ordered_json& fields) {
  auto line = nlohmann::ordered_json::object();
  for (const auto& [column, value] : columns.items()) {
    std::string name = column;
    while (fields.contains(name) || (name != column && columns.contains(name))) name.insert(0, "row_");
    line[name] = value;
  }
  line.update(fields);
  return line;
}

}  // namespace preftune::report
