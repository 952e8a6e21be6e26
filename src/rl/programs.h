// The user's programs as every rank sees them. They run on each node, under its first rank that leads a tensor group. A
// group of samples is served where its first is sampled, and other ranks reach that node by messages, which move
// between the passes of sampling. Of a tensor group, only the first rank takes part.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "generate/pace.h"
#include "parallel/mailbox.h"
#include "rl/program_host.h"
#include "rl/reward_sample.h"
#include "runtime/runtime.h"

namespace preftune::rl {

class Programs {
 public:
  struct Fault {
    std::string message;   // Empty if there is none.
    int64_t episode = -1;  // The number of the sample that it befell, if that is known.
  };

  static bool are_needed(const job::OnlineSettings& settings);

  // Collective. The arguments must outlive it. Throws RewardError.
  Programs(const runtime::Runtime& runtime, const job::OnlineSettings& settings, const RewardSamples& samples,
           std::function<TrainerState()> state);

  // As ProgramHost's.
  const std::vector<std::string>& function_names() const { return function_names_; }

  // Starts a round of sampling. `data_ranks` has the one that samples each number.
  void begin(std::vector<int> data_ranks, int64_t group);
  int64_t id_of(int64_t number) const { return first_id_ + number; }

  // All ranks of a tensor group call these alike.
  void ask_environment(int64_t number, std::string line);
  void finished(const data::Example& row, const data::Completion& sample);
  void fail(Fault fault);

  // Moves messages and pipes on. It does not block.
  void advance();
  // Does so for a moment, or until `is_enough`.
  void advance_for_a_moment(const std::function<bool()>& is_enough);

  // Collective over the tensor group. It waits a moment for the environment's answers, and gives all or none.
  std::optional<std::vector<std::string>> take_answers(std::span<const int64_t> numbers);
  // Whether a program has failed, as far as the tensor group has agreed.
  bool has_failed() const { return has_failed_; }

  // What is left for this rank to do, but for sampling.
  generate::Pace::Work work() const;

  // Collective, once no rank has work left. Returns the same fault on all. Without one, rewards() has all answers.
  Fault end();
  // Without the secrets of the environment's command, which its messages may repeat.
  std::string redacted(std::string_view text) const;
  const std::vector<RewardLines>& rewards() const { return rewards_; }

  // Collective. They throw RewardError.
  void refuse_surplus();
  void finish();

 private:
  struct Letter;

  bool leads() const { return mesh_.tensor.rank() == 0; }
  int rank_of(int data_rank) const { return data_rank * mesh_.tensor.size(); }
  int host_of(int64_t number) const { return hosts_[data_ranks_[number - number % group_]]; }
  void on_hosts(const std::function<void()>& work);
  void send(int to, const Letter& letter);
  void take(Letter letter);
  void take_letters();
  void report(Fault fault);

  const parallel::World& world_;
  const parallel::Mesh& mesh_;
  const job::OnlineSettings& settings_;
  const RewardSamples& samples_;
  std::function<TrainerState()> state_;
  parallel::Mailbox mailbox_;
  std::vector<int> hosts_;  // For each data rank, the rank that runs its node's programs.
  std::optional<ProgramHost> host_;
  std::vector<std::string> function_names_;

  int64_t first_id_ = 0;
  int64_t group_ = 1;
  std::vector<int> data_ranks_;
  std::map<int64_t, std::string> answers_;  // The environment's.
  std::vector<RewardLines> rewards_;
  Fault own_fault_;
  bool knows_of_fault_ = false;
  bool has_failed_ = false;
};

}  // namespace preftune::rl
