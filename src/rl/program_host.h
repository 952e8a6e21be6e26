// The user's programs on one node, and the samples that they serve. One rank of the node owns it, and nothing here
// communicates. The order in which samples go to the rewards never depends on timing.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "job/settings.h"
#include "rl/request_program.h"
#include "rl/reward_command.h"

namespace preftune::rl {

// What reward functions get as `trainer_state`, by transformers' names.
struct TrainerState {
  int64_t global_step = 0;  // The steps that are done.
  int64_t max_steps = 0;
  double epoch = 0;
  int64_t num_input_tokens_seen = 0;
};

// A line for each of the two kinds of reward program: a sample, or the answer to it. It is empty if there is none.
struct RewardLines {
  std::string command;
  std::string functions;
};

void transfer(auto& archive, RewardLines& lines) { archive(lines.command, lines.functions); }

// Samples go by their numbers in a round of sampling. The methods throw RewardError, or RequestError with such a
// number.
class ProgramHost {
 public:
  // The part of a round that this node serves.
  struct Share {
    int64_t first_id = 0;           // An episode's id is its number plus this.
    int64_t group = 1;              // Samples of a prompt.
    std::map<int64_t, int> owners;  // The rank that samples each. They are whole groups.
    TrainerState state;
  };

  // Starts the programs, and waits until the bridge has imported the user's code.
  explicit ProgramHost(const job::OnlineSettings& settings);

  // Of the functions, and then of the environments that have get_reward.
  const std::vector<std::string>& function_names() const { return function_names_; }

  void begin(Share share);
  void ask_environment(int64_t number, std::string_view line);
  // Closes its episode, and has it rewarded. Each rank's samples come in an order of its own that has no timing in it.
  void finished(int64_t number, RewardLines sample);

  // Does not block. Returns the environment's answers.
  std::vector<ProgramAnswer> advance();
  // Until a program has something to give or take.
  void wait(double seconds) const;
  bool busy() const;

  // Once it is not busy: the answers to all samples.
  std::map<int64_t, RewardLines> take_rewards() { return std::exchange(rewards_, {}); }

  void refuse_surplus();
  void finish();

 private:
  struct Source {
    std::deque<int64_t> arrived;
    int64_t left = 0;  // Its samples that have not been passed on, whether they have arrived or not.
  };

  struct Batch {
    std::vector<int64_t> numbers;
    size_t missing = 0;
  };

  RequestProgram& environment() const { return environment_ ? *environment_ : *bridge_; }
  int64_t worker_of(int64_t number) const;
  void import_functions();
  void pass_on_in_turn();
  void pass_on(int64_t number);
  void take_batch_answer(const ProgramAnswer& answer);

  const job::OnlineSettings& settings_;
  std::optional<RewardCommand> command_;
  std::unique_ptr<RequestProgram> environment_;
  std::unique_ptr<RequestProgram> bridge_;
  std::vector<std::string> function_names_;

  Share share_;
  std::map<int64_t, int64_t> places_;  // Of each sample among those of the share.
  int64_t batch_size_ = 1;
  std::vector<Batch> batches_;
  std::map<int, Source> sources_;  // By rank. Those that have samples left.
  int next_source_ = 0;
  std::map<int64_t, RewardLines> samples_;
  std::map<int64_t, RewardLines> rewards_;
};

}  // namespace preftune::rl
