#include "rl/reward_sample.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "data/conversation.h"
#include "generate/completion_text.h"
#include "rl/json_line.h"
#include "rl/response.h"

namespace preftune::rl {
namespace {

using Json = nlohmann::ordered_json;

Json sample_of(std::string_view row, Json completion, std::span<const int32_t> ids) {
  Json columns = Json::parse(row, nullptr, /*allow_exceptions=*/false);
  require(columns.is_object() && columns.contains("prompt"), "a sample's row is an object with a prompt");
  columns["completion"] = std::move(completion);
  if (!ids.empty()) columns["completion_ids"] = std::vector(ids.begin(), ids.end());
  return columns;
}

// After a prompt that is a string, the messages were plain text too.
Json sample_of(const data::Example& row, const data::EpisodeLog& episode, std::span<const int32_t> ids) {
  Json sample = sample_of(row.columns, Json::parse(episode.messages), ids);
  sample["prompt"] = Json::parse(episode.prompt);
  if (sample["prompt"].is_array()) return sample;
  std::string text;
  for (const data::Turn& turn : data::read_conversation(sample["completion"])) text += turn.text;
  sample["completion"] = text;
  return sample;
}

}  // namespace

std::string reward_sample(std::string_view row, std::string_view completion, std::span<const int32_t> ids) {
  return json_line(sample_of(row, completion, ids));
}

std::string RewardSamples::for_command(const data::Example& row, const data::Completion& sample) const {
  const data::EpisodeLog& episode = sample.rollout.value().episode;
  if (episode.turns == 0)
    return reward_sample(row.columns, generate::completion_text(tokenizer_, row.prompt, sample.tokens), sample.tokens);
  Json line = sample_of(row, episode, sample.tokens);
  line["completion"] = episode.answer;
  line["messages"] = data::transcript_of(episode);
  return json_line(line);
}

std::string RewardSamples::for_functions(const data::Example& row, const data::Completion& sample) const {
  const data::EpisodeLog& episode = sample.rollout.value().episode;
  if (episode.turns > 0) return json_line(sample_of(row, episode, sample.tokens));
  const std::string line = for_command(row, sample);
  const auto response = splits_reasoning_ ? split_response(tokenizer_, row.prompt, sample.tokens) : std::nullopt;
  return response ? with_response(line, *response) : line;
}

std::string RewardSamples::for_model(const data::Example& row, const data::Completion& sample) const {
  const data::EpisodeLog& episode = sample.rollout.value().episode;
  if (episode.turns > 0) return json_line(sample_of(row, episode, {}));
  return reward_sample(row.columns, generate::completion_text(tokenizer_, row.prompt, sample.tokens));
}

}  // namespace preftune::rl
