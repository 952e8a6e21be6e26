// One episode, as a conversation between the model and an environment: it writes the environment's requests, reads its
// answers, and gives the tokens that those add. It does no input or output itself.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "data/row_encoder.h"
#include "data/settings.h"
#include "generate/request.h"
#include "job/reward_settings.h"

namespace preftune::rl {

struct EpisodeSettings {
  job::EnvironmentSettings environment;
  const data::RowEncoder* encoder = nullptr;
  data::LengthLimits limits;  // Of the rows' own prompts.
};

// The methods that read an answer throw InputError, with a sentence that follows the environment's name.
class Episode {
 public:
  // The settings and the row must outlive it. `most_tokens` bounds all that follows the prompt.
  Episode(const EpisodeSettings& settings, const data::Example& row, int64_t id, int64_t most_tokens);

  std::string reset_request(int64_t seed) const;
  // `earlier` is another episode, or null. If it got the same answer for the same row, its prompt is taken.
  void read_reset(const std::string& answer, const Episode* earlier);
  bool has_prompt() const { return opening_ != nullptr; }
  const data::Tokens& prompt() const;

  // After a turn of the model, which is the end of `response`.
  std::string step_request(const generate::Response& response);
  // The tokens up to the model's next turn, or nothing if the episode is over.
  std::optional<data::Tokens> read_step(const std::string& answer, const generate::Response& response);

  data::EpisodeLog log() const;
  // For a message: a line for each turn so far.
  std::string describe() const;

 private:
  struct Opening;
  struct Record;

  std::shared_ptr<const Opening> open(const std::string& answer, const Episode* earlier) const;
  bool is_last_turn() const;

  const EpisodeSettings& settings_;
  const data::Example& row_;
  int64_t id_;
  int64_t most_tokens_;
  std::shared_ptr<const Opening> opening_;
  std::shared_ptr<Record> record_;
  int64_t turn_begin_ = 0;  // In the response.
};

}  // namespace preftune::rl
