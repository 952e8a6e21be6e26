// Samples one data rank's share of a round: single turns, or episodes with an environment. Each sample goes to the
// reward programs as soon as it has ended.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "generate/pace.h"
#include "generate/partition.h"
#include "rl/cohorts.h"
#include "rl/episode.h"
#include "rl/programs.h"

namespace preftune::rl {

// The ranks of a tensor group do all of this alike. Its arguments must outlive it.
class ShareSampler {
 public:
  // Each of `prompts` has `group` samples, whose numbers count through all of them. `programs` may be null.
  ShareSampler(generate::Engine& engine, generate::Pace& pace, Programs* programs, const data::Batch& prompts,
               int64_t group, std::span<const generate::RequestPart> share);

  void sample_turns();
  // `random` gives the environment's seeds. At most `most_open` episodes are open at once.
  void sample_episodes(const EpisodeSettings& settings, int64_t most_tokens, int64_t most_open,
                       const RandomStream& random);

  // Each with one completion. Only an episode has its prompt and its log.
  std::vector<data::Example> take_samples() { return std::move(finished_); }
  double waiting_seconds() const { return waiting_seconds_; }
  // Episode::describe(), or nothing if that episode was not opened here.
  std::string describe(int64_t number) const;

 private:
  struct Sample {
    const data::Example* row;
    int64_t number;
    int64_t sequence = -1;  // In the engine.
  };

  void submit(const data::Tokens& prompt, Range samples);
  std::vector<int64_t> step();
  void finish(int64_t index);
  void open_episodes(const EpisodeSettings& settings, int64_t most_tokens, int64_t most_open,
                     const RandomStream& random, Cohorts& cohorts);
  std::optional<std::vector<std::string>> await_answers(std::span<const int64_t> episodes);
  void resume(std::span<const int64_t> episodes, std::span<const std::string> answers, const EpisodeSettings& settings);

  generate::Engine& engine_;
  generate::Pace& pace_;
  Programs* programs_;
  int64_t group_;
  std::vector<Sample> samples_;
  std::vector<Episode> episodes_;     // Of the first samples: those that have been opened.
  std::vector<int64_t> of_sequence_;  // The index of each sequence's sample.
  int64_t running_ = 0;               // The samples that are in a turn.
  std::vector<data::Example> finished_;
  double waiting_seconds_ = 0;
};

}  // namespace preftune::rl
