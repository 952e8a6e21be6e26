// Follows one held-out metric: which step had its best value, and for how many evaluations it has not gained.
#pragma once

#include <optional>

#include "data/stored_rows.h"
#include "job/settings.h"
#include "output/train_state.h"

namespace preftune::output {

class BestModel {
 public:
  // `held_out` is null only if the settings are not in use. `earlier` is what the checkpoint `resumed` has recorded. It
  // is forgotten, with a warning, if it was chosen by another criterion or on other rows.
  BestModel(job::BestModelSettings settings, const data::StoredRows* held_out, const checkpoint::Checkpoint* resumed,
            const std::optional<TrainState::Best>& earlier);

  // For a resume after which the metric measures something else. It warns if there was a best.
  void forget();

  // Throws InputError unless the metric is among these.
  void check_is_among(const objectives::Metrics& metrics) const;

  // `checkpoint` is where this step will be saved, if it is the best.
  void observe(int64_t step, const objectives::Metrics& metrics, const std::filesystem::path& checkpoint);

  std::optional<int64_t> step() const { return best_ ? std::optional(best_->step) : std::nullopt; }
  // The checkpoint that recorded this very best, though it was moved or set aside since. Throws InputError if none
  // does.
  std::filesystem::path find_checkpoint(const std::filesystem::path& output_dir) const;
  bool is_loaded_at_end() const { return settings_.load_at_end; }
  bool out_of_patience() const { return settings_.patience && without_gain_ >= *settings_.patience; }
  std::string describe() const;  // "eval_loss 0.4321, at step 200"

  std::optional<TrainState::Best> state() const;

 private:
  job::BestModelSettings settings_;
  std::string criterion_;
  std::optional<TrainState::Best> best_;
  std::filesystem::path resumed_beside_;
  int64_t without_gain_ = 0;
};

}  // namespace preftune::output
