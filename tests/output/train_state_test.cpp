#include "output/train_state.h"

#include <gmock/gmock.h>

#include "checkpoint/checkpoint_writer.h"
#include "support/scratch_folder.h"

namespace preftune::output {
namespace {

// Under the names, and in the forms, that checkpoints of format 1 have.
const Notes kStored{
    {"run", "abc"},
    {"started", "1700000000"},
    {"history", "Up to step 2, it was trained with seed 1, not 2.\n"},
    {"updates", "5"},
    {"tokens", "1234"},
    {"unlogged", StepTotals{.sums = {{"loss", 0.25}}, .steps = 1}.serialize()},
    {"unevaluated", "true"},
    {"failed_evaluation", "true"},
    {"loss_scale", "32768"},
    {"updates_at_loss_scale", "3"},
    {"steps_not_finite", "2"},
    {"steps_too_high", "0"},
    {"best_criterion", "the lowest eval_loss on the rows 1f"},
    {"best_checkpoint", "/runs/checkpoint-4"},
    {"best_step", "4"},
    {"best_value", "0.1234567890123456"},
    {"evaluations_without_gain", "1"},
    {"objective.kl_coef", "0.05"},
    {"hardware", "4 x A100, 2 a node"},
    {"libraries", "NCCL 2"},
    {"layout", "2 3 2 selective 4096 256 16 1"},
};

class StoredState : public testing::Test {
 protected:
  checkpoint::Checkpoint with(const Notes& notes) const {
    const std::filesystem::path folder = scratch_.path() / "checkpoint-7";
    checkpoint::ShardWriter shard(checkpoint::begin_checkpoint(folder, "id"), 0, "id");
    checkpoint::commit_checkpoint(folder, "id", {.step = 7, .notes = notes}, {shard.finish()});
    return checkpoint::Checkpoint(folder);
  }

  ScratchFolder scratch_;
};

TEST_F(StoredState, EveryNoteIsReadAndWrittenBackUnchanged) {
  const TrainState state = TrainState::of(with(kStored));
  EXPECT_EQ(state.step, 7);
  EXPECT_EQ(state.skipped.not_finite, 2);
  EXPECT_EQ(state.best.value().value, 0.1234567890123456);
  EXPECT_EQ(state.objective.at("kl_coef"), 0.05);
  EXPECT_EQ(state.notes(), kStored);
}

TEST_F(StoredState, TheLayoutHoldsOnlyOnTheSameHardware) {
  const TrainState state = TrainState::of(with(kStored));
  EXPECT_EQ(state.layout_on({.name = "A100", .ranks = 4, .ranks_per_node = 2}).value().concurrent_samples, 16);
  EXPECT_FALSE(state.layout_on({.name = "A100", .ranks = 4, .ranks_per_node = 4}));
}

TEST_F(StoredState, ACacheForFewerSamplesIsKept) {
  auto notes = kStored;
  notes["layout"] += " 4";
  const TrainState state = TrainState::of(with(notes));
  EXPECT_EQ(state.layout_on({.name = "A100", .ranks = 4, .ranks_per_node = 2}).value().cached_samples, 4);
  EXPECT_EQ(state.notes(), notes);
}

TEST_F(StoredState, ACheckpointOfSomethingElseIsRefused) {
  EXPECT_THAT([&] { TrainState::of(with({})); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("does not record a training run")));
}

}  // namespace
}  // namespace preftune::output
