// The model that a run leaves in its output folder, and what its checkpoints record so that a merge can write the same.
#pragma once

#include "checkpoint/checkpoint_state.h"
#include "output/dtype_choice.h"
#include "output/output_folder.h"

namespace preftune::output {

// All methods but files() are collective. What it is given must outlive it.
class FinalModel {
 public:
  // As in hf::ModelCard.
  struct Outcome {
    int64_t step = 0;
    std::map<std::string, double> results;
  };

  FinalModel(const runtime::Runtime& runtime, const job::RunSettings& settings, const load::ModelSource& source,
             const params::Parameters& parameters, const hf::RunIdentity& identity, const hf::ModelCard& card);

  const hf::ModelFiles& files() const { return source_.files; }

  // For a checkpoint of the weights as they are now, without the model's files and the TrainState.
  checkpoint::CheckpointState checkpoint_state(int64_t step) const;

  // Without save_final_model, it writes only the record that the run has ended.
  void write(const OutputFolder& output, int64_t step, const Outcome& outcome) const;

 private:
  const runtime::Runtime& runtime_;
  const job::RunSettings& settings_;
  const load::ModelSource& source_;
  const params::Parameters& parameters_;
  const hf::RunIdentity& identity_;
  const hf::ModelCard& card_;
  DtypeChoice dtype_;
  std::string tower_fingerprint_;  // Empty unless the model passes tensors through.
};

}  // namespace preftune::output
