// Weights that PyTorch and bitsandbytes wrote. weights/make.py made the files.
#include <algorithm>

#include "hf/model_weights.h"
#include "support/errors.h"
#include "support/model_fixtures.h"
#include "support/scratch_folder.h"

namespace preftune::hf {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;

const fs::path kFixtures = PREFTUNE_SOURCE_DIR "/tests/hf/weights";
constexpr const char* kTorchFile = "pytorch_model.bin";

template <class Source>
std::vector<float> values_of(Source& source, const TensorInfo& tensor, const Box& box) {
  std::vector<float> values(box.size());
  source.read(tensor, box, Tensor::dense(values.data(), DType::kFp32, box.rows.size(), box.cols.size()));
  return values;
}

std::string replaced(std::string bytes, const std::string& from, const std::string& to) {
  return bytes.replace(bytes.find(from), from.size(), to);
}

class ForeignWeightsTest : public testing::Test {
 protected:
  ModelWeights load(const std::string& name, const std::string& bytes) const {
    std::ofstream(scratch_.path() / name, std::ios::binary) << bytes;
    return ModelWeights(scratch_.path());
  }

  ScratchFolder scratch_;
};

class TorchFormatTest : public ForeignWeightsTest, public testing::WithParamInterface<const char*> {
 protected:
  std::string bytes_ = read_file(kFixtures / GetParam());
};

INSTANTIATE_TEST_SUITE_P(Each, TorchFormatTest, testing::Values("zip.bin", "zip64.bin", "legacy.bin"));

TEST_P(TorchFormatTest, EveryViewOfAStorageReadsBack) {
  struct View {
    TensorInfo tensor;
    int64_t first, row_step, col_step;  // Each value is its own place in the storage.
  };
  const std::vector<View> views{{{"grid", {4, 6}}, 0, 6, 1},     {{"tied", {4, 6}}, 0, 6, 1},
                                {{"window", {3, 3}}, 8, 6, 1},   {{"transposed", {6, 4}}, 0, 1, 6},
                                {{"spaced", {2, 3}}, 1, 12, 2},  {{"column", {4}}, 1, 0, 6},
                                {{"repeated", {2, 6}}, 6, 0, 1}, {{"parameter", {6}}, 18, 0, 1}};
  ModelWeights weights = load(kTorchFile, bytes_);
  EXPECT_EQ(weights.dtype(), DType::kFp32);
  EXPECT_EQ(weights.tensors().size(), 12);
  for (const auto& [tensor, first, row_step, col_step] : views) {
    for (const Box& box : {whole(tensor), Box{{tensor.rows() / 2, tensor.rows()}, {1, 3}}}) {
      std::vector<float> expected(box.size());
      for (int64_t i = 0; i < box.size(); ++i) {
        const int64_t row = box.rows.begin + i / box.cols.size();
        expected[i] = static_cast<float>(first + row * row_step + (box.cols.begin + i % box.cols.size()) * col_step);
      }
      EXPECT_EQ(values_of(weights, tensor, box), expected) << tensor.name;
    }
  }
  EXPECT_THAT([&] { weights.read({"positions", {3}}, {}, {}); }, RefusesWith(kTorchFile, "positions", "I64"));
}

TEST_P(TorchFormatTest, AFileCutShortIsRefused) {
  for (size_t size = 0; size < bytes_.size(); size += 13) {
    ASSERT_THAT([&] { load(kTorchFile, bytes_.substr(0, size)); }, RefusesWith(kTorchFile, "truncated")) << size;
  }
}

TEST_P(TorchFormatTest, AFlippedBitIsRefusedOrStaysInsideTheFile) {
  int refused = 0;
  load(kTorchFile, bytes_);
  for (int64_t offset = 0; offset < std::ssize(bytes_); ++offset) {
    flip_bit(scratch_.path() / kTorchFile, offset);
    try {
      ModelWeights weights(scratch_.path());
      for (const TensorInfo& tensor : weights.tensors()) {
        if (tensor.shape.size() == 2) values_of(weights, tensor, whole(tensor));
      }
    } catch (const InputError& failure) {
      ASSERT_THAT(failure.what(), testing::AllOf(HasSubstr(scratch_.path()), testing::Not(HasSubstr("shorter"))));
      ++refused;
    }
    flip_bit(scratch_.path() / kTorchFile, offset);
  }
  EXPECT_GT(refused, 0);
}

TEST_F(ForeignWeightsTest, TorchShardsFollowTheirIndexAndYieldToSafetensors) {
  fs::copy(kFixtures / "zip.bin", scratch_.path() / "pytorch_model-1.bin");
  fs::copy(kFixtures / "legacy.bin", scratch_.path() / "pytorch_model-2.bin");
  EXPECT_THAT([&] { const ModelWeights weights(scratch_.path()); }, RefusesWith("pytorch_model.bin.index.json"));
  ModelWeights weights = load("pytorch_model.bin.index.json",
                              R"({"weight_map": {"column": "pytorch_model-1.bin", "spaced": "pytorch_model-2.bin"}})");
  EXPECT_THAT(weights.tensors(), ElementsAre(TensorInfo{"column", {4}}, TensorInfo{"spaced", {2, 3}}));
  EXPECT_EQ(weights.dtype(), DType::kBf16);
  EXPECT_THAT(values_of(weights, {"spaced", {2, 3}}, {{1, 2}, {0, 3}}), ElementsAre(13, 15, 17));
  EXPECT_FALSE(load(kWeightsFile, read_file(kFixtures / "nf4.safetensors")).has("column"));
}

TEST_F(ForeignWeightsTest, OnlyPlainTensorsAreTakenFromAPickle) {
  const std::string zip = read_file(kFixtures / "zip.bin");
  const std::string legacy = read_file(kFixtures / "legacy.bin");
  const std::vector<std::pair<std::string, std::string>> faults{
      {"\x80\2cbuiltins\nprint\n)R.", "needs builtins.print"},
      {"\x80\4\x8C\2os\x8C\6getcwd\x93)R.", "needs os.getcwd"},
      {replaced(zip, "_rebuild_tensor_v2", "_rebuild_tensor_v9"), "needs torch._utils._rebuild_tensor_v9"},
      {"\x80\2)\x81.", "opcode 0x81"},
      {"\x80\2h\5.", "malformed"},
      {"\x80\2X\xFF\xFF\xFF\xFF", "long text"},
      {"\x80\2" + std::string(5'000'000, '('), "too long"},
      {"\x80\2]q\0h\0a."s, "not a file that torch.save wrote"},
      {replaced(legacy, "K\4K\6\x86", "K\5K\6\x86"), "too few values for grid"},
      {replaced(zip, "little", "bigger"), "not little-endian"},
      {"<html>Not found</html>", "not a file that torch.save wrote"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"}};
  for (const auto& fault : faults) {
    EXPECT_THAT([&] { load(kTorchFile, fault.first); }, RefusesWith(kTorchFile, fault.second));
  }
}

TEST_F(ForeignWeightsTest, EveryKindOfWeightsCountsAsAModel) {
  for (const char* name :
       {kWeightsFile, kWeightsIndexFile, kTorchFile, "pytorch_model.bin.index.json", "adapter_model.safetensors"}) {
    EXPECT_FALSE(holds_model_weights(scratch_.path()));
    const fs::path file = scratch_.write(name, "");
    EXPECT_TRUE(holds_model_weights(scratch_.path())) << name;
    fs::remove(file);
  }
}

TEST_F(ForeignWeightsTest, Nf4MatricesHaveTheValuesThatBitsandbytesGives) {
  ModelWeights weights = load(kWeightsFile, read_file(kFixtures / "nf4.safetensors"));
  const SafetensorsFile last_rows(kFixtures / "nf4-last-rows.safetensors");
  EXPECT_THAT(weights.tensors(), ElementsAre(TensorInfo{"as_bf16", {2, 64}}, TensorInfo{"nested", {331, 50}},
                                             TensorInfo{"norm", {2}}, TensorInfo{"odd", {5, 27}}));
  EXPECT_EQ(weights.dtype(), DType::kFp16);
  EXPECT_FALSE(weights.has("odd.absmax"));
  for (const TensorInfo& tensor : weights.tensors()) {
    ASSERT_EQ(weights.is_quantised(tensor.name), tensor.name != "norm");
    if (tensor.name == "norm") continue;
    const TensorInfo kept{tensor.name, last_rows.entries().at(tensor.name).shape};
    for (const Box& box : {whole(kept), Box{{1, kept.rows()}, {3, 22}}, Box{{kept.rows() - 1, kept.rows()}, {1, 2}}}) {
      EXPECT_EQ(values_of(weights, tensor, {box.rows.shifted(tensor.rows() - kept.rows()), box.cols}),
                values_of(last_rows, kept, box))
          << tensor.name;
    }
  }
  EXPECT_THAT([&] { weights.read({"odd", {68, 1}}, {}, {}); }, RefusesWith("odd", "[5, 27]"));
}

TEST_F(ForeignWeightsTest, OtherQuantisationsAreRefusedWithWhatIsSupported) {
  const std::string bytes = read_file(kFixtures / "nf4.safetensors");
  const auto loading = [&](const std::string& from, const std::string& to) {
    return [this, changed = replaced(bytes, from, to)] { load(kWeightsFile, changed); };
  };
  const auto unsupported = [](const char* format) { return RefusesWith(kWeightsFile, format, "NF4 in blocks of 64"); };
  EXPECT_THAT(loading("bitsandbytes__nf4", "bitsandbytes__fp4"), unsupported("FP4"));
  EXPECT_THAT(loading("odd.absmax", "linear.SCB"), unsupported("8-bit"));
  EXPECT_THAT(loading("odd.absmax", "up.qweight"), unsupported("GPTQ or AWQ"));
  EXPECT_THAT(loading("\"blocksize\": 64", "\"blocksize\":128"), unsupported("blocksize of 128"));
  EXPECT_THAT(loading("blocksize\": 256", "blocksize\": 512"), unsupported("nested_blocksize of 512"));
  EXPECT_THAT(loading("odd.absmax", "odd.absmin"), RefusesWith("odd.absmax is missing"));
  EXPECT_THAT(loading("[5, 27]", "[6, 27]"), RefusesWith("odd", "do not fit"));
  EXPECT_THAT(loading("[5, 27]", "[5, 27}"), RefusesWith("quant_state of odd"));
}

}  // namespace
}  // namespace preftune::hf
