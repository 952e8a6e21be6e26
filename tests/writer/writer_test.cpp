// The threads of src/io, in a program of their own that is quick to build for ThreadSanitizer.
#include <gmock/gmock.h>

#include <deque>
#include <future>
#include <set>

#include "base/error.h"
#include "checkpoint/background_writer.h"
#include "checkpoint/checkpoint.h"
#include "io/folder_lock.h"
#include "support/scratch_folder.h"

namespace preftune {
namespace {

namespace fs = std::filesystem;
using Status = checkpoint::BackgroundWriter::Status;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

// Each rank holds one row, which is overwritten for every save as a snapshot is.
class BackgroundWriterTest : public testing::Test {
 protected:
  static constexpr int kRanks = 3;

  BackgroundWriterTest() {
    for (int rank = 0; rank < kRanks; ++rank) writers_.emplace_back(600);
  }

  fs::path begin(int step) {
    step_ = step;
    folder_ = scratch_.path() / fmt::format("checkpoint-{}", step);
    return checkpoint::staging_folder(folder_, "id");
  }

  void save(int rank, const checkpoint::OnProgress& before = [] {}) {
    rows_[rank].assign(2, static_cast<float>(10 * step_ + rank));
    const auto fill = [=, this](checkpoint::ShardWriter& shard) {
      before();
      shard.write("weights", tensor_, {{rank, rank + 1}, {0, 2}}, view_of(rows_[rank]));
    };
    const auto commit = [this](const std::vector<std::string>& entries) {
      checkpoint::commit_checkpoint(folder_, "id", {.step = step_}, entries);
    };
    writers_[rank].save({folder_, "id", rank, kRanks, fill, commit});
  }

  void expect_whole() {
    for (checkpoint::BackgroundWriter& writer : writers_) {
      writer.wait();
      EXPECT_EQ(writer.status(), Status::kIdle);
    }
    const checkpoint::Checkpoint checkpoint(folder_);
    checkpoint.verify();
    std::vector<float> values(kRanks);
    checkpoint.section("weights")->read(tensor_, {{0, kRanks}, {1, 2}}, view_of(values).reshaped(kRanks, 1));
    EXPECT_THAT(values, ElementsAre(10 * step_, 10 * step_ + 1, 10 * step_ + 2));
    EXPECT_THAT(names_in(folder_), ElementsAre("manifest.json", "rank-00000.h5", "rank-00001.h5", "rank-00002.h5"));
  }

  const TensorInfo tensor_{"layer.weight", {kRanks, 2}};
  ScratchFolder scratch_;
  fs::path folder_;
  int step_ = 0;
  std::vector<std::vector<float>> rows_{kRanks};
  std::deque<checkpoint::BackgroundWriter> writers_;
};

TEST_F(BackgroundWriterTest, TheThreadsCommitOneCheckpointAfterAnotherByThemselves) {
  for (int step = 1; step <= 5; ++step) {
    begin(step);
    for (int rank = 0; rank < kRanks; ++rank) save(rank);
    expect_whole();
  }
  EXPECT_EQ(names_in(scratch_.path()).size(), 5);
}

TEST_F(BackgroundWriterTest, TheNameWaitsForTheLastShard) {
  std::promise<void> go;
  begin(1);
  save(0);
  save(1);
  save(2, [&] { go.get_future().wait(); });
  EXPECT_NE(writers_[0].wait_for_shard(), "");
  EXPECT_NE(writers_[1].wait_for_shard(), "");
  EXPECT_EQ(writers_[0].status(), Status::kBusy);
  EXPECT_FALSE(fs::exists(folder_));
  go.set_value();
  expect_whole();
}

TEST_F(BackgroundWriterTest, EntriesThatTheFolderDoesNotShowCanBeSupplied) {
  const fs::path staging = begin(1);
  save(1);
  save(2);
  std::vector<std::string> entries{writers_[1].wait_for_shard(), writers_[2].wait_for_shard()};
  ASSERT_TRUE(fs::remove(staging / "rank-00002.entry"));
  save(0);
  entries.push_back(writers_[0].wait_for_shard());
  writers_[0].supply(entries);
  expect_whole();
}

TEST_F(BackgroundWriterTest, ARanksFailureIsKeptAndTheOthersCanGiveUp) {
  begin(1);
  save(0);
  save(1, [] { throw Error("the disk is full"); });
  save(2);
  EXPECT_EQ(writers_[1].wait_for_shard(), "");
  EXPECT_EQ(writers_[1].status(), Status::kFailed);
  for (checkpoint::BackgroundWriter& writer : writers_) writer.abandon();
  EXPECT_THAT([&] { writers_[1].check(); }, ThrowsMessage<Error>(HasSubstr("the disk is full")));
  EXPECT_EQ(writers_[0].status(), Status::kIdle);
  EXPECT_FALSE(fs::exists(folder_));
}

TEST_F(BackgroundWriterTest, TheDestructorDoesNotWaitForARankThatHasDied) {
  begin(1);
  save(0);
  EXPECT_NE(writers_[0].wait_for_shard(), "");
  writers_.clear();
  EXPECT_FALSE(fs::exists(folder_));
}

TEST(BackgroundWriter, AWaitForAThreadThatIsStuckEnds) {
  std::promise<void> go;
  checkpoint::BackgroundWriter writer(0.05);
  writer.run("somewhere", [&](const checkpoint::OnProgress&) { go.get_future().wait(); });
  writer.wait();
  EXPECT_THAT([&] { writer.check(); }, ThrowsMessage<Error>(HasSubstr("somewhere: the file system has not answered")));
  go.set_value();
}

class FolderLockTest : public testing::Test {
 protected:
  // A file as a job leaves it when it is killed.
  void leave_lock_of(const io::LockHolder& holder) const {
    fs::create_directories(folder_);
    const io::FolderLock lock(scratch_.path(), holder);
    fs::copy_file(scratch_.path() / io::kLockFile, folder_ / io::kLockFile);
  }

  auto taking(const io::LockHolder& holder, double beat) const {
    return [=, this] { const io::FolderLock lock(folder_, holder, beat); };
  }

  static constexpr double kNever = 1e6;  // A beat with which any wait would outlast the test.
  const io::LockHolder here_{"the first", "this boot", "7"};
  const io::LockHolder beside_{"the second", "this boot", "8"};
  const io::LockHolder elsewhere_{"the third", "another boot", "9"};
  ScratchFolder scratch_;
  fs::path folder_ = scratch_.path() / "runs/one";
};

TEST_F(FolderLockTest, LeavesNothingBehind) {
  taking(here_, kNever)();
  EXPECT_TRUE(fs::is_empty(scratch_.path()));
}

TEST_F(FolderLockTest, OnOneHostEvenASuspendedHolderKeepsIt) {
  const io::FolderLock lock(folder_, here_, kNever);
  EXPECT_THAT(taking(beside_, 0.01), ThrowsMessage<InputError>(HasSubstr("in use by another job (the first)")));
  EXPECT_NO_THROW(lock.check());
  EXPECT_THAT(names_in(folder_), ElementsAre(io::kLockFile));
}

TEST_F(FolderLockTest, FromAnotherHostTheCounterShowsThatTheHolderLives) {
  const io::FolderLock lock(folder_, here_, 0.01);
  EXPECT_THAT(taking(elsewhere_, 3), ThrowsMessage<InputError>(HasSubstr("the first")));
}

TEST_F(FolderLockTest, ADeadHoldersLockIsTakenAtOnceOnItsHostAndAfterASilenceElsewhere) {
  leave_lock_of(here_);
  EXPECT_NO_THROW(taking(beside_, kNever)());
  leave_lock_of(here_);
  EXPECT_NO_THROW(taking(elsewhere_, 0.005)());
  EXPECT_TRUE(fs::is_empty(folder_));
}

TEST_F(FolderLockTest, ARequeuedJobTakesItFromItsEarlierSelfWhichNotices) {
  std::optional<io::FolderLock> earlier(std::in_place, folder_, here_, 0.01);
  const io::FolderLock requeued(folder_, {"the requeued", "another boot", here_.job, 1}, kNever);
  EXPECT_THAT([&] { earlier->check(); }, ThrowsMessage<Error>(HasSubstr("taken over by another job (the requeued)")));
  earlier.reset();
  EXPECT_THAT(names_in(folder_), ElementsAre(io::kLockFile));
}

TEST_F(FolderLockTest, AHolderNoticesThatAnotherJobHasComeAndGone) {
  const io::FolderLock suspended(folder_, here_, kNever);
  taking(elsewhere_, 0.005)();
  EXPECT_THAT([&] { suspended.check(); }, ThrowsMessage<Error>(HasSubstr("is gone")));
}

}  // namespace
}  // namespace preftune
