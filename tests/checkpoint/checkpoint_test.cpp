#include "checkpoint/checkpoint.h"

#include <future>

#include "hf/model_weights.h"
#include "io/digest.h"
#include "merge/merge.h"
#include "support/errors.h"
#include "support/model_fixtures.h"
#include "support/scratch_folder.h"

namespace preftune::checkpoint {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

const TensorInfo kMatrix{"layer.weight", {13, 10}};
const TensorInfo kVector{"norm.weight", {7}};

CheckpointState some_state(int64_t step = 4) {
  return {step,
          DType::kBf16,
          {{"config.json", "{\"dtype\": \"float32\"}"}, {"tokenizer.model", {"\xFF\0\1", 3}}},
          {{"layout", "2x2"}, {"recipe", "a: \"b\"\n"}}};
}

// Saves `tensors` as "weights", cut into a grid with one cell a rank.
void save(const fs::path& folder, int down, int across, const std::string& id = "first", DType dtype = DType::kFp32,
          const std::vector<TensorInfo>& tensors = {kMatrix, kVector}) {
  const fs::path staging = begin_checkpoint(folder, id);
  std::vector<std::string> entries;
  for (int rank = 0; rank < down * across; ++rank) {
    ShardWriter writer(staging, rank, id);
    for (const TensorInfo& tensor : tensors) {
      const Box box{split(tensor.rows(), down, rank / across), split(tensor.cols(), across, rank % across)};
      writer.write("weights", tensor, box, Patch(box, dtype, rank % 2).fill(tensor.name));
    }
    entries.push_back(writer.finish());
  }
  commit_checkpoint(folder, id, some_state(), entries);
}

class CheckpointTest : public testing::Test {
 protected:
  auto opening() const {
    return [this] { const Checkpoint checkpoint(folder_); };
  }

  // Saves these boxes of kMatrix, one a rank.
  void save_boxes(const std::vector<Box>& boxes) {
    const std::string id = std::to_string(++saves_);
    const fs::path staging = begin_checkpoint(folder_, id);
    std::vector<std::string> entries;
    for (const Box& box : boxes) {
      ShardWriter writer(staging, static_cast<int>(entries.size()), id);
      writer.write("weights", kMatrix, box, Patch(box, DType::kFp32).fill(kMatrix.name));
      entries.push_back(writer.finish());
    }
    commit_checkpoint(folder_, id, some_state(), entries);
  }

  // Changes the manifest as a writer with other ideas would, with a checksum that fits.
  void rewrite_manifest(const std::string& from, const std::string& to) const {
    std::string text = read_file(folder_ / "manifest.json");
    text.replace(text.find(from), from.size(), to);
    const std::string rest = text.substr(text.find('\n') + 1);
    write_file(folder_ / "manifest.json", "{ \"sha256\": \"" + io::sha256(rest) + "\",\n" + rest);
  }

  void damage_first_row() const {
    Patch row({{0, 1}, {0, 5}}, DType::kFp32);
    const std::string bytes(row.fill(kMatrix.name).row<char>(), row.view().bytes());
    const size_t at = read_file(folder_ / "rank-00000.h5").find(bytes);
    ASSERT_NE(at, std::string::npos);
    flip_bit(folder_ / "rank-00000.h5", static_cast<int64_t>(at));
  }

  ScratchFolder scratch_;
  fs::path folder_ = scratch_.path() / "checkpoint-4";
  int saves_ = 0;  // No two saves may share an id.
};

TEST_F(CheckpointTest, AnyLayoutReadsWhatAnotherWroteInAnyType) {
  for (const DType stored : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    save(folder_, 2, 3, "first", stored);
    const auto weights = Checkpoint(folder_).section("weights");
    for (const TensorInfo& tensor : {kMatrix, kVector}) {
      EXPECT_TRUE(reads_back(*weights, tensor, whole(tensor), stored));
      for (int cell = 0; cell < 12; ++cell) {
        const Box box{split(tensor.rows(), 3, cell / 4), split(tensor.cols(), 4, cell % 4)};
        EXPECT_TRUE(reads_back(*weights, tensor, box, DType::kFp32, cell % 2)) << name_of(stored) << " " << cell;
      }
    }
  }
}

TEST_F(CheckpointTest, TensorsSpanChunksAndBands) {
  const std::vector<TensorInfo> tensors{{"tall", {4500, 501}}, {"wide", {300'001}}};
  save(folder_, 1, 1, "first", DType::kFp32, tensors);
  const auto weights = Checkpoint(folder_).section("weights");
  EXPECT_TRUE(reads_back(*weights, tensors[0], {{3, 4500}, {1, 500}}, DType::kBf16));
  EXPECT_TRUE(reads_back(*weights, tensors[1], {{0, 1}, {99'999, 300'001}}));
}

TEST_F(CheckpointTest, KeepsItsStateAndLeavesNothingElse) {
  save(folder_, 2, 1);
  const Checkpoint checkpoint(folder_);
  EXPECT_EQ(checkpoint.state(), some_state());
  EXPECT_THAT(checkpoint.tensors("weights"), ElementsAre(kMatrix, kVector));
  EXPECT_THAT(checkpoint.tensors("reference"), testing::IsEmpty());
  EXPECT_THAT(names_in(scratch_.path()), ElementsAre("checkpoint-4"));
  EXPECT_THAT(names_in(folder_), ElementsAre("manifest.json", "model", "rank-00000.h5", "rank-00001.h5"));
  EXPECT_THAT(read_file(folder_ / "manifest.json"), HasSubstr("\"layout\": \"2x2\""));
}

TEST_F(CheckpointTest, SectionsHaveAnyNameAndARankWritesManyBoxesOrNone) {
  const fs::path staging = begin_checkpoint(folder_, "id");
  const TensorInfo counts{"a/b [c]", {3}};
  const std::vector<int32_t> written{16'777'217, -1, 0};
  ShardWriter busy(staging, 0, "id");
  for (const Box& box : {Box{{0, 1}, {0, 4}}, Box{{0, 1}, {4, 10}}, Box{{1, 13}, {0, 10}}}) {
    busy.write("first/moment", kMatrix, box, Patch(box, DType::kFp16).fill(kMatrix.name));
  }
  busy.write("counts", counts, whole(counts), view_of(written));
  commit_checkpoint(folder_, "id", some_state(), {busy.finish(), ShardWriter(staging, 1, "id").finish()});

  const Checkpoint checkpoint(folder_);
  EXPECT_TRUE(reads_back(*checkpoint.section("first/moment"), kMatrix, whole(kMatrix)));
  std::vector<int32_t> read(3);
  checkpoint.section("counts")->read(counts, whole(counts), view_of(read));
  EXPECT_EQ(read, written);
}

TEST_F(CheckpointTest, ReadsMoreShardsThanItKeepsOpen) {
  save(folder_, 7, 10);
  EXPECT_TRUE(reads_back(*Checkpoint(folder_).section("weights"), kMatrix, whole(kMatrix)));
}

TEST_F(CheckpointTest, OneThreadSavesWhileAnotherReads) {
  save(folder_, 2, 2);
  auto saved = std::async(std::launch::async, [&] { save(scratch_.path() / "checkpoint-8", 3, 3); });
  for (int i = 0; i < 10; ++i)
    EXPECT_TRUE(reads_back(*Checkpoint(folder_).section("weights"), kMatrix, whole(kMatrix)));
  saved.get();
  EXPECT_TRUE(reads_back(*Checkpoint(scratch_.path() / "checkpoint-8").section("weights"), kMatrix, whole(kMatrix)));
}

TEST_F(CheckpointTest, OpensOnlyTheShardsThatHoldTheBox) {
  save(folder_, 2, 1);
  const auto weights = Checkpoint(folder_).section("weights");
  fs::remove(folder_ / "rank-00001.h5");
  EXPECT_TRUE(reads_back(*weights, kMatrix, {{0, 7}, {0, 10}}));
  EXPECT_THAT([&] { reads_back(*weights, kMatrix, {{0, 8}, {0, 10}}); }, RefusesWith("rank-00001.h5", "missing"));
}

TEST_F(CheckpointTest, AnAbsentOrReshapedTensorIsRefusedEvenForAnEmptyBox) {
  save(folder_, 1, 1);
  const Checkpoint checkpoint(folder_);
  EXPECT_THAT([&] { checkpoint.section("weights")->read({"other", {1}}, {}, {}); }, RefusesWith("has no other"));
  EXPECT_THAT([&] { checkpoint.section("reference")->read(kMatrix, {}, {}); }, RefusesWith("reference"));
  EXPECT_THAT([&] { checkpoint.section("weights")->read({kMatrix.name, {10, 13}}, {}, {}); },
              RefusesWith("[13, 10]", "[10, 13]"));
}

TEST_F(CheckpointTest, GapsAndOverlapsAreNotCommitted) {
  const Range all{0, 10};
  const auto not_once = ThrowsMessage<Error>(HasSubstr("weights/layer.weight exactly once"));
  EXPECT_THAT([&] { save_boxes({{{0, 6}, all}, {{7, 13}, all}}); }, not_once);
  EXPECT_THAT([&] { save_boxes({{{0, 13}, all}, {{0, 13}, all}}); }, not_once);
  EXPECT_THAT([&] { save_boxes({{{0, 7}, all}, {{6, 12}, all}}); }, not_once);  // The areas add up.
  EXPECT_THAT([&] { save_boxes({Box{}}); }, not_once);
  EXPECT_THAT(list_checkpoints(scratch_.path()), testing::IsEmpty());
}

TEST_F(CheckpointTest, AShardOnAnotherHostsDiskIsNotCommitted) {
  const fs::path staging = begin_checkpoint(folder_, "id");
  const std::string entry = ShardWriter(staging, 3, "id").finish();
  fs::remove(staging / "rank-00003.h5");
  EXPECT_THAT([&] { commit_checkpoint(folder_, "id", {}, {entry}); }, ThrowsMessage<Error>(HasSubstr("all hosts")));
}

TEST_F(CheckpointTest, ReplacesAFolderOfItsNameAndTakesNothingFromAnAbandonedSave) {
  save(folder_, 2, 2);
  ShardWriter(begin_checkpoint(folder_, "abandoned"), 9, "abandoned").finish();
  Checkpoint(folder_).verify();
  save(folder_.string() + "/", 1, 1, "second");
  Checkpoint(folder_).verify();
  EXPECT_THAT(names_in(folder_), ElementsAre("manifest.json", "model", "rank-00000.h5"));
  EXPECT_THAT(names_in(scratch_.path()), ElementsAre(".checkpoint-4.abandoned.partial", "checkpoint-4"));
}

TEST_F(CheckpointTest, AFullDiskIsAnErrorAndSparesTheLastCheckpoint) {
  const std::vector<TensorInfo> tensors{{"large", {600, 500}}, kVector};
  save(folder_, 1, 1, "first", DType::kFp32, tensors);
  const rlim_t size = fs::file_size(folder_ / "rank-00000.h5");
  for (const rlim_t room : {rlim_t{10}, rlim_t{1000}, size / 2, size - 1}) {
    const FullDisk disk(room);
    EXPECT_THAT([&] { save(folder_, 1, 1, std::to_string(++saves_), DType::kFp32, tensors); },
                ThrowsMessage<Error>(HasSubstr("rank-00000.h5: cannot be written (File too large)")));
  }
  Checkpoint(folder_).verify();
  EXPECT_TRUE(reads_back(*Checkpoint(folder_).section("weights"), kVector, whole(kVector)));
}

TEST_F(CheckpointTest, MissingAndTruncatedFilesAreNamed) {
  EXPECT_THAT(opening(), RefusesWith("checkpoint-4", "not a folder"));
  save(folder_, 2, 1);
  EXPECT_THAT([&] { Checkpoint(scratch_.path()).verify(); }, RefusesWith("no manifest.json", folder_.string()));
  fs::resize_file(folder_ / "rank-00001.h5", 100);
  EXPECT_THAT(opening(), RefusesWith("rank-00001.h5", "truncated"));
  fs::remove(folder_ / "rank-00000.h5");
  EXPECT_THAT(opening(), RefusesWith("rank-00000.h5", "missing"));
  fs::remove(folder_ / "model/config.json");
  EXPECT_THAT(opening(), RefusesWith("config.json", "missing"));
  fs::remove(folder_ / "manifest.json");
  EXPECT_THAT(opening(), RefusesWith("no manifest.json"));
}

TEST_F(CheckpointTest, ForeignAndMisnamedShardsAreRefused) {
  const fs::path other = scratch_.path() / "other";
  save(folder_, 1, 2, "first", DType::kFp32, {kMatrix});
  save(other, 1, 2, "other", DType::kFp32, {kMatrix});
  fs::rename(other / "rank-00001.h5", folder_ / "rank-00001.h5");
  EXPECT_THAT(opening(), RefusesWith("rank-00001.h5", "its id is other, not first"));

  save_boxes({whole(kMatrix), {}, {}});
  fs::copy_file(folder_ / "rank-00001.h5", folder_ / "rank-00002.h5", fs::copy_options::overwrite_existing);
  EXPECT_THAT(opening(), RefusesWith("rank-00002.h5", "shard of rank 1"));
}

TEST_F(CheckpointTest, ANewerFormatIsRefusedBeforeAnythingElseIsRead) {
  fs::create_directory(folder_);
  write_file(folder_ / "manifest.json", R"({"format": "preftune-checkpoint", "format_version": 2})");
  EXPECT_THAT(opening(), RefusesWith("format version 2", "newer preftune"));
}

TEST_F(CheckpointTest, AManifestIsNotTrustedForItsChecksumAlone) {
  const std::vector<std::array<std::string, 3>> faults{{"\"config.json\"", "\"../config.json\"", "outside"},
                                                       {"[0,0,13,0,10]", "[0,0,14,0,10]", "exactly once"},
                                                       {"[0,0,13,0,10]", "[5,0,13,0,10]", "not listed"},
                                                       {"[13,10]", "[]", "exactly once"},
                                                       {"\"step\"", "\"stop\"", "step"}};
  for (const auto& [from, to, complaint] : faults) {
    save(folder_, 1, 1);
    rewrite_manifest(from, to);
    EXPECT_THAT(opening(), RefusesWith("manifest.json", complaint));
  }
}

TEST_F(CheckpointTest, ReadingDamagedValuesNamesTheFileAndTheTensor) {
  save(folder_, 1, 2);
  damage_first_row();
  const Checkpoint checkpoint(folder_);
  EXPECT_THAT([&] { reads_back(*checkpoint.section("weights"), kMatrix, whole(kMatrix)); },
              RefusesWith("rank-00000.h5", "layer.weight", "damaged"));
  EXPECT_THAT([&] { checkpoint.verify(0, 2); }, RefusesWith("rank-00000.h5", "checksum"));
  checkpoint.verify(1, 2);
}

TEST_F(CheckpointTest, AFlipInAnyByteIsFoundAndNeverReadAsAValue) {
  save(folder_, 1, 1);
  for (const char* name : {"manifest.json", "model/config.json", "model/tokenizer.model", "rank-00000.h5"}) {
    const auto size = static_cast<int64_t>(fs::file_size(folder_ / name));
    for (int64_t offset = 0; offset < size; ++offset) {
      flip_bit(folder_ / name, offset);
      try {
        const Checkpoint checkpoint(folder_);
        ASSERT_THROW(checkpoint.verify(), InputError) << name << " " << offset;
        ASSERT_TRUE(reads_back(*checkpoint.section("weights"), kMatrix, whole(kMatrix))) << offset;
      } catch (const InputError& failure) {
        ASSERT_THAT(failure.what(), HasSubstr(name)) << offset;
      }
      flip_bit(folder_ / name, offset);
    }
  }
  Checkpoint(folder_).verify();
}

TEST_F(CheckpointTest, CheckpointsAreListedByStepAndNotByName) {
  for (const char* name : {"checkpoint-9", "checkpoint-100", "checkpoint-20", "checkpoint-5.bak", "checkpoint-"}) {
    fs::create_directory(scratch_.path() / name);
  }
  scratch_.write("checkpoint-7", "a file");
  begin_checkpoint(scratch_.path() / "checkpoint-200", "id");
  EXPECT_THAT(list_checkpoints(scratch_.path()),
              ElementsAre(scratch_.path() / "checkpoint-100", scratch_.path() / "checkpoint-20",
                          scratch_.path() / "checkpoint-9"));
  EXPECT_THAT(list_checkpoints(scratch_.path() / "absent"), testing::IsEmpty());
}

TEST_F(CheckpointTest, MergingGivesOneModelFromEveryLayout) {
  save(folder_, 1, 1);
  merge::merge_checkpoint(Checkpoint(folder_), scratch_.path() / "one", DType::kBf16);
  save(folder_, 3, 2);
  merge::merge_checkpoint(Checkpoint(folder_), scratch_.path() / "six", DType::kBf16);
  EXPECT_EQ(read_file(scratch_.path() / "one/model.safetensors"), read_file(scratch_.path() / "six/model.safetensors"));

  hf::ModelWeights weights(scratch_.path() / "six");
  EXPECT_EQ(weights.dtype(), DType::kBf16);
  for (const TensorInfo& tensor : {kMatrix, kVector}) EXPECT_TRUE(reads_back(weights, tensor, whole(tensor)));
  const hf::ModelFiles files = hf::read_model_files(scratch_.path() / "six");
  EXPECT_THAT(files.at("config.json"), HasSubstr("bfloat16"));
  EXPECT_EQ(files.at("tokenizer.model"), some_state().model_files.at("tokenizer.model"));
}

TEST_F(CheckpointTest, AMergeNeverWritesOverTheCheckpoint) {
  save(folder_, 1, 1);
  for (const fs::path& out : {folder_, folder_ / "model", folder_ / "manifest.json"}) {
    EXPECT_THAT([&] { merge::merge_checkpoint(Checkpoint(folder_), out, DType::kFp16); }, RefusesWith(out.string()));
  }
  EXPECT_EQ(Checkpoint(folder_).state(), some_state());
}

// These folders stand for the checkpoints on users' disks. Never regenerate them: add one for each new version.
TEST(CheckpointFormatTest, Version1StaysReadable) {
  const Checkpoint checkpoint(PREFTUNE_SOURCE_DIR "/tests/checkpoint/format-1");
  checkpoint.verify();
  EXPECT_EQ(checkpoint.state().step, 4);
  EXPECT_EQ(checkpoint.state().notes.at("layout"), "1x2");
  for (const char* section : {"weights", "as bf16", "as fp16"}) {
    EXPECT_THAT(checkpoint.tensors(section), ElementsAre(kMatrix, kVector));
    for (const TensorInfo& tensor : {kMatrix, kVector}) {
      EXPECT_TRUE(reads_back(*checkpoint.section(section), tensor, whole(tensor))) << section;
    }
  }
}

TEST_F(CheckpointTest, AFailedMergeLeavesNothing) {
  save(folder_, 1, 2);
  damage_first_row();
  EXPECT_THAT([&] { merge::merge_checkpoint(Checkpoint(folder_), scratch_.path() / "out", DType::kFp32); },
              RefusesWith("rank-00000.h5"));
  EXPECT_THAT(names_in(scratch_.path()), ElementsAre("checkpoint-4"));
}

}  // namespace
}  // namespace preftune::checkpoint
