#include <cstring>

#include "hf/model_card.h"
#include "hf/model_weights.h"
#include "hf/model_writer.h"
#include "hf/resolve_model.h"
#include "support/errors.h"
#include "support/model_fixtures.h"
#include "support/scratch_folder.h"

namespace preftune::hf {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

const std::vector<TensorInfo> kTensors{{"embed", {11, 6}}, {"norm", {6}}, {"head", {5, 6}}};
const ModelFiles kFiles{{"config.json", "{}"}, {"tokenizer.json", "words"}};

void write_model(const fs::path& folder, DType dtype, int64_t shard_bytes = ModelWriter::kShardBytes,
                 const ModelFiles& files = kFiles, const std::vector<TensorInfo>& tensors = kTensors) {
  ModelWriter writer(folder, files, tensors, dtype, nullptr, shard_bytes);
  for (const TensorInfo& tensor : tensors) {
    for (int part = 0; part < 2; ++part) {
      Patch rows({split(tensor.rows(), 2, part), {0, tensor.cols()}}, part == 0 ? DType::kFp32 : DType::kBf16, part);
      writer.append(rows.fill(tensor.name));
    }
  }
  writer.finish();
}

class ModelFolderTest : public testing::Test {
 protected:
  auto loading() const {
    return [this] { const ModelWeights weights(folder_); };
  }

  void write_weights(const std::string& header, const std::string& values) const {
    std::string length(8, '\0');
    const uint64_t size = header.size();
    std::memcpy(length.data(), &size, sizeof size);
    scratch_.write("model.safetensors", length + header + values);
  }

  ScratchFolder scratch_;
  fs::path folder_ = scratch_.path();
};

TEST_F(ModelFolderTest, AnyBoxReadsBackInAnyTypeFromOneFileOrShards) {
  for (const DType stored : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    for (const int64_t shard_bytes : {ModelWriter::kShardBytes, int64_t{100}}) {
      write_model(folder_, stored, shard_bytes);
      ModelWeights weights(folder_);
      EXPECT_EQ(weights.dtype(), stored);
      for (const TensorInfo& tensor : kTensors) {
        EXPECT_TRUE(reads_back(weights, tensor, whole(tensor), stored));
        EXPECT_TRUE(reads_back(weights, tensor, {split(tensor.rows(), 2, 1), {0, 6}}, DType::kFp16));
        EXPECT_TRUE(reads_back(weights, tensor, {split(tensor.rows(), 2, 0), {2, 5}}, DType::kFp32, 3));
      }
    }
  }
}

TEST_F(ModelFolderTest, ATensorLargerThanABandIsReadWhole) {
  const TensorInfo tall{"tall", {4500, 501}};
  write_model(folder_, DType::kFp32, ModelWriter::kShardBytes, kFiles, {tall});
  ModelWeights weights(folder_);
  EXPECT_TRUE(reads_back(weights, tall, {{1, 4500}, {2, 501}}, DType::kBf16));
}

TEST_F(ModelFolderTest, RewritingAFolderFromTransformersGivesItsBytes) {
  const fs::path source = PREFTUNE_SOURCE_DIR "/tests/conformance/models/llama";
  ModelWeights weights(source);
  ModelWriter writer(folder_, read_model_files(source), weights.tensors(), weights.dtype());
  for (const TensorInfo& tensor : weights.tensors()) {
    const Patch values(whole(tensor), DType::kFp32);
    weights.read(tensor, whole(tensor), values.view());
    writer.append(values.view());
  }
  writer.finish();
  EXPECT_TRUE(read_file(folder_ / kWeightsFile) == read_file(source / kWeightsFile));
  EXPECT_EQ(read_model_files(folder_), read_model_files(source));
}

TEST_F(ModelFolderTest, ShardsAreFilledToTheLimitAndIndexed) {
  write_model(folder_, DType::kBf16, 72);
  const std::string last = "model-00002-of-00002.safetensors";
  EXPECT_THAT(read_weights_index(folder_ / kWeightsIndexFile),
              ElementsAre(testing::Pair("embed", "model-00001-of-00002.safetensors"), testing::Pair("head", last),
                          testing::Pair("norm", last)));
  EXPECT_THAT(read_file(folder_ / kWeightsIndexFile), HasSubstr("\"total_size\": 204"));
}

TEST_F(ModelFolderTest, TheConfigKeepsItsSpellingAndOrder) {
  const auto written = [&](const std::string& config) {
    write_model(folder_, DType::kFp16, ModelWriter::kShardBytes, {{"config.json", config}});
    std::string text = read_file(folder_ / "config.json");
    std::erase_if(text, [](char letter) { return letter == ' ' || letter == '\n'; });
    return text;
  };
  EXPECT_EQ(written(R"({"z":1e-05,"dtype":"float32","a":1.0})"), R"({"z":1e-05,"dtype":"float16","a":1.0})");
  EXPECT_EQ(written(R"({"torch_dtype":null,"a":2})"), R"({"torch_dtype":"float16","a":2})");
  EXPECT_EQ(written(R"({"torch_dtype":"x","dtype":"y"})"), R"({"torch_dtype":"float16","dtype":"float16"})");
  EXPECT_EQ(written("{}"), R"({"torch_dtype":"float16"})");
  EXPECT_THAT([&] { written("[1"); }, RefusesWith("config.json"));
}

TEST_F(ModelFolderTest, ANewModelDisplacesTheOldOneAndNothingElse) {
  scratch_.write("metrics.jsonl", "{}");
  write_model(folder_, DType::kBf16, 72, {{"config.json", "{}"}, {"chat_template.jinja", "old"}});
  for (int again = 0; again < 2; ++again) {
    write_model(folder_, DType::kFp32);
    EXPECT_THAT(names_in(folder_), ElementsAre(kModelCardFile, "config.json", "earlier-model", "metrics.jsonl",
                                               "model.safetensors", kModelRecordFile, "tokenizer.json"));
  }
  EXPECT_THAT(names_in(folder_ / "earlier-model"),
              ElementsAre(kModelCardFile, "chat_template.jinja", "config.json", "model-00001-of-00002.safetensors",
                          "model-00002-of-00002.safetensors", kWeightsIndexFile, kModelRecordFile));
}

TEST_F(ModelFolderTest, AModelIsRetiredWholeThoughOneShardHasChanged) {
  write_model(folder_, DType::kBf16, 72);
  scratch_.write("model-00002-of-00002.safetensors", "edited");
  const std::set<std::string> before = names_in(folder_);
  retire_model(folder_);
  EXPECT_THAT(names_in(folder_), ElementsAre("earlier-model"));
  EXPECT_EQ(names_in(folder_ / "earlier-model"), before);
}

TEST(ModelRecordTest, ARecordWithoutTheLaterKeysOpens) {
  const std::optional<ModelRecord> record = ModelRecord::parse(
      R"({"format": "preftune-model", "step": 2, "ends_run": true, "dtype": "bf16", "files": {}, "identity": {}})");
  EXPECT_FALSE(record.value().dtype_was_asked);
  EXPECT_FALSE(record.value().can_be_made_again());
}

TEST_F(ModelFolderTest, AWriteThatFailsLeavesTheOldModel) {
  write_model(folder_, DType::kBf16);
  const std::set<std::string> before = names_in(folder_);
  const ModelFiles files = read_model_files(folder_);
  EXPECT_THROW(ModelWriter(folder_, kFiles, kTensors, DType::kFp32).finish(), Error);
  {
    const FullDisk disk(400);
    EXPECT_THAT([&] { write_model(folder_, DType::kFp32); },
                testing::ThrowsMessage<Error>(HasSubstr("model.safetensors: cannot be written")));
  }
  EXPECT_EQ(names_in(folder_), before);
  EXPECT_EQ(read_model_files(folder_), files);
  EXPECT_EQ(ModelWeights(folder_).dtype(), DType::kBf16);
}

TEST_F(ModelFolderTest, OnlyTheModelsOwnSmallFilesAreRead) {
  EXPECT_THAT([&] { read_model_files(folder_ / "absent"); }, RefusesWith("absent", "not a folder"));
  EXPECT_THAT([&] { read_model_files(folder_); }, RefusesWith("no config.json"));
  scratch_.write("manifest.json", "{}");
  EXPECT_THAT([&] { read_model_files(folder_); }, RefusesWith("preftune-merge"));
  const ModelFiles files{{"config.json", "{}"}, {"additional_chat_templates/tools.jinja", "{{ x }}"}};
  write_model_files(folder_, files);
  EXPECT_EQ(read_model_files(folder_), files);
  fs::create_symlink("nowhere", folder_ / "chat_template.jinja");
  EXPECT_THAT([&] { read_model_files(folder_); }, RefusesWith("chat_template.jinja"));
}

TEST_F(ModelFolderTest, WrappersArePeeledAndOtherTypesRefusedOnlyWhenRead) {
  write_weights(R"({"module._orig_mod.w": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]},
                    "mask": {"dtype": "BOOL", "shape": [9], "data_offsets": [6, 15]},
                    "none": {"dtype": "F32", "shape": [0], "data_offsets": [15, 15]},
                    "scale": {"dtype": "F32", "shape": [], "data_offsets": [15, 19]}})",
                "\x80\x3F\x80\xC0\xC0\x3F" + std::string(13, '\0'));
  ModelWeights weights(folder_);
  EXPECT_EQ(weights.dtype(), DType::kBf16);
  EXPECT_TRUE(weights.has("w"));
  EXPECT_FALSE(weights.has("v"));
  std::vector<float> values(3);
  weights.read({"w", {3}}, {{0, 1}, {0, 3}}, view_of(values));
  EXPECT_THAT(values, ElementsAre(1, -4, 1.5));
  EXPECT_THAT([&] { weights.read({"mask", {9}}, {}, {}); }, RefusesWith("mask", "BOOL"));
  EXPECT_THAT([&] { weights.read({"w", {1, 3}}, {}, {}); }, RefusesWith("model.safetensors", "[3]", "[1, 3]"));
  EXPECT_THAT([&] { weights.read({"v", {3}}, {}, {}); }, RefusesWith("lack v"));
}

TEST_F(ModelFolderTest, MalformedHeadersAreRefused) {
  const std::vector<std::pair<std::string, std::string>> faults{
      {R"({"w": )", "not a JSON object"},
      {R"({"w": 1})", "lacks a valid"},
      {R"({"w": {"dtype": "F32", "shape": [2]}})", "lacks a valid"},
      {R"({"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}})", "do not fit"},
      {R"({"w": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}})", "do not fit"},
      {R"({"w": {"dtype": "F32", "shape": [4611686018427387906], "data_offsets": [0, 8]}})", "do not fit"},
      {R"({"w": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}})", "gap"},
      {R"({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})", "too long"},
      {R"({"w": {"dtype": "I8", "shape": [8], "data_offsets": [0, 8]}})", "not quantized"},
      {R"({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
           "module.w": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}})",
       "name one tensor"}};
  for (const auto& [header, complaint] : faults) {
    write_weights(header, "12345678");
    EXPECT_THAT(loading(), RefusesWith(folder_.string(), complaint)) << header;
  }
}

TEST_F(ModelFolderTest, AFileCutAnywhereIsCalledTruncated) {
  write_model(folder_, DType::kBf16);
  for (uintmax_t size = fs::file_size(folder_ / kWeightsFile); size-- > 0;) {
    fs::resize_file(folder_ / kWeightsFile, size);
    ASSERT_THAT(loading(), RefusesWith("model.safetensors", "truncated")) << size;
  }
}

TEST_F(ModelFolderTest, EachWayOfLackingWeightsHasItsOwnAdvice) {
  EXPECT_THAT(loading(), RefusesWith("random_init"));
  scratch_.write("model.gguf", "");
  EXPECT_THAT(loading(), RefusesWith("model.gguf", "save_pretrained"));
  fs::remove(folder_ / "model.gguf");
  scratch_.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(loading(), RefusesWith("git lfs pull"));
  scratch_.write("model.safetensors", "<html>Not found</html>");
  EXPECT_THAT(loading(), RefusesWith("not a safetensors file"));

  write_model(folder_, DType::kBf16, 72);
  fs::remove(folder_ / "model-00002-of-00002.safetensors");
  EXPECT_THAT(loading(), RefusesWith("model-00002-of-00002.safetensors", "missing"));
  scratch_.write(kWeightsIndexFile, R"({"weight_map": {"head": "model-00001-of-00002.safetensors"}})");
  EXPECT_THAT(loading(), RefusesWith("lacks head"));
  scratch_.write(kWeightsIndexFile, R"({"weight_map": {"head": "../model.safetensors"}})");
  EXPECT_THAT(loading(), RefusesWith("beside their index"));
  scratch_.write(kWeightsIndexFile, "{}");
  EXPECT_THAT(loading(), RefusesWith("weight_map"));
  fs::remove(folder_ / kWeightsIndexFile);
  EXPECT_THAT(loading(), RefusesWith("has shards, but not"));
}

// Whatever would go to the network is refused here, with a message that names HF_HUB_OFFLINE.
class ResolveTest : public ModelFolderTest {
 protected:
  void SetUp() override {
    ASSERT_EQ(setenv("HF_HUB_CACHE", folder_.c_str(), 1), 0);
    ASSERT_EQ(setenv("HF_HUB_OFFLINE", "1", 1), 0);
  }

  static auto resolving(const std::string& name, ModelParts parts = ModelParts::kAll,
                        const std::string& revision = "") {
    return [=] { return resolve_model(name, revision, parts); };
  }
};

TEST_F(ResolveTest, APathIsNeverLookedUpOnTheHub) {
  EXPECT_EQ(resolving(folder_)(), folder_);
  EXPECT_THAT(resolving(scratch_.write("model.gguf", "")), RefusesWith("is a file"));
  const fs::path before = fs::current_path();
  fs::current_path(folder_);
  fs::create_directory("outputs");
  for (const char* path :
       {"/absent/model", "./absent", "../absent", "~/absent", "a/b/c", "absent/", "outputs/run", ""}) {
    EXPECT_THAT(resolving(path), RefusesWith("no such folder")) << path;
  }
  EXPECT_THAT(resolving("owner/run"), RefusesWith("HF_HUB_OFFLINE"));
  fs::current_path(before);
}

TEST_F(ResolveTest, ASnapshotServesOnlyThePartsThatItHolds) {
  const std::string commit(40, 'c');
  const fs::path repository = folder_ / "models--owner--tiny";
  const fs::path snapshot = repository / "snapshots" / commit;
  const auto needs_the_hub = RefusesWith("HF_HUB_OFFLINE");
  write_model_files(repository, {{"refs/main", commit}});
  EXPECT_THAT(resolving("owner/tiny", ModelParts::kConfig), needs_the_hub);

  write_model_files(snapshot, kFiles);
  EXPECT_EQ(resolving("owner/tiny", ModelParts::kConfig)(), snapshot);
  EXPECT_THAT(resolving("owner/tiny", ModelParts::kTokenizer), needs_the_hub);

  write_model_files(repository / ".no_exist" / commit, {{"tokenizer_config.json", ""}});
  EXPECT_THAT(resolving("owner/tiny", ModelParts::kTokenizer), RefusesWith("chat_template.jinja", "HF_HUB_OFFLINE"));

  write_model_files(repository / ".no_exist" / commit, {{"chat_template.jinja", ""}});
  EXPECT_EQ(resolving("owner/tiny", ModelParts::kTokenizer)(), snapshot);
  EXPECT_THAT(resolving("owner/tiny"), needs_the_hub);

  write_model(snapshot, DType::kBf16, 72);
  EXPECT_EQ(resolving("owner/tiny")(), snapshot);
  EXPECT_EQ(resolving("owner/tiny", ModelParts::kAll, commit)(), snapshot);
  EXPECT_THAT(resolving("owner/tiny", ModelParts::kAll, "v2"), needs_the_hub);
  EXPECT_THAT(resolving("owner/tiny", ModelParts::kAll, "../main"), RefusesWith("not a revision"));

  fs::remove(snapshot / "model-00002-of-00002.safetensors");
  EXPECT_THAT(resolving("owner/tiny"), needs_the_hub);
}

TEST_F(ResolveTest, AnAdapterResolvesWithoutAModel) {
  const std::string commit(40, 'c');
  const fs::path repository = folder_ / "models--owner--tiny";
  const fs::path snapshot = repository / "snapshots" / commit;
  write_model_files(repository, {{"refs/main", commit}});
  write_model_files(repository / ".no_exist" / commit, {{"tokenizer_config.json", ""}, {"tokenizer.json", ""}});
  write_model_files(snapshot, {{"adapter_config.json", "{}"}});
  EXPECT_THAT(resolving("owner/tiny"), RefusesWith("HF_HUB_OFFLINE"));
  write_model_files(snapshot, {{"adapter_model.safetensors", ""}});
  for (const ModelParts parts : {ModelParts::kConfig, ModelParts::kTokenizer, ModelParts::kAll}) {
    EXPECT_EQ(resolving("owner/tiny", parts)(), snapshot);
  }
}

}  // namespace
}  // namespace preftune::hf
