// When an episode that waits for its environment rejoins the batch. Rounding follows a batch's make-up, so this must
// not depend on when the answer comes. Sampling goes in rounds, and a turn that ends in one round is followed by the
// next turn so many rounds later as there are cohorts. With two, the environment has all of the other cohort's turn to
// answer.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

namespace preftune::rl {

class Cohorts {
 public:
  explicit Cohorts(int64_t count) : due_(count) {}

  int64_t count() const { return std::ssize(due_); }

  // The episode joins with the next round but `rounds`.
  void add(int64_t episode, int64_t rounds) {
    due_[rounds].insert(std::ranges::upper_bound(due_[rounds], episode), episode);
  }
  void add_after_turn(int64_t episode) { add(episode, count() - 1); }

  // Those of the next round, in order.
  const std::vector<int64_t>& next() const { return due_.front(); }

  // `running` counts the episodes that are in a turn, those of next() among them.
  void start_round(int64_t running) {
    due_.pop_front();
    due_.emplace_back();
    stragglers_ = std::max(running, std::ssize(next())) / 4;
  }

  // A round does not wait for its longest turns, which go on in the next one's batch.
  bool is_round_over(int64_t running) const { return running <= stragglers_; }

 private:
  std::deque<std::vector<int64_t>> due_;
  int64_t stragglers_ = 0;
};

}  // namespace preftune::rl
