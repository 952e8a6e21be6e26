// Adapter folders, and their merging into a base model.
#include "hf/adapter.h"

#include <algorithm>
#include <cmath>

#include "hf/model_card.h"
#include "hf/model_weights.h"
#include "hf/model_writer.h"
#include "merge/merge.h"
#include "merge/merge_lora.h"
#include "merge/merged_weights.h"
#include "support/errors.h"
#include "support/model_fixtures.h"
#include "support/scratch_folder.h"
#include "tensor/nf4.h"
#include "tensor/nf4_quantizer.h"

namespace preftune::hf {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Tensors = std::vector<TensorInfo>;
using Values = std::vector<float>;

const fs::path kModels = fs::path(PREFTUNE_SOURCE_DIR) / "tests/conformance/models";
const TensorInfo kEmbedding{"model.embed_tokens.weight", {9, 70}};
const TensorInfo kHead{"lm_head.weight", {9, 70}};
const TensorInfo kQuery{"model.layers.0.q_proj.weight", {37, 70}};
const TensorInfo kKey{"model.layers.0.k_proj.weight", {5, 70}};
const TensorInfo kA{"model.layers.0.q_proj.lora_A.weight", {3, 70}};
const TensorInfo kB{"model.layers.0.q_proj.lora_B.weight", {37, 3}};
const std::string kTied = R"({"vocab_size": 9, "num_hidden_layers": 1, "tie_word_embeddings": true})";

Values read_all(TensorSource& source, const TensorInfo& tensor) {
  Values values(whole(tensor).size());
  source.read(tensor, whole(tensor), Tensor::dense(values.data(), DType::kFp32, tensor.rows(), tensor.cols()));
  return values;
}

Values values_of(const TensorInfo& tensor, const std::string& owner) {
  Patch patch(whole(tensor), DType::kFp32);
  const auto* values = patch.fill(owner + tensor.name).row<float>();
  return {values, values + whole(tensor).size()};
}

Values plus_product(Values sum, double scale, const Values& b, const Values& a, size_t rank) {
  const size_t cols = a.size() / rank;
  for (size_t i = 0; i < sum.size(); ++i) {
    double product = 0;
    for (size_t k = 0; k < rank; ++k) product += double{b[i / cols * rank + k]} * a[k * cols + i % cols];
    sum[i] = static_cast<float>(sum[i] + scale * product);
  }
  return sum;
}

// Exact, for whole numbers as small as these.
Values adapted(const Values& base) { return plus_product(base, 2, values_of(kB, "tuned"), values_of(kA, "tuned"), 3); }

void write_folder(const fs::path& folder, const ModelFiles& files, const Tensors& tensors, const std::string& owner,
                  DType dtype = DType::kFp32) {
  ModelWriter writer(folder, files, tensors, dtype, nullptr, 3000);
  for (const TensorInfo& tensor : tensors) writer.append(Patch(whole(tensor), dtype).fill(owner + tensor.name));
  writer.finish();
}

std::string config_with(const std::string& settings) { return R"({"peft_type": "LORA", "r": 3, )" + settings + "}"; }

class AdapterTest : public testing::Test {
 protected:
  AdapterTest() { write_base({kEmbedding, kQuery, kKey}); }

  void write_base(const Tensors& tensors, const std::string& config = kTied) const {
    write_folder(base_, {{kConfigFile, config}, {"tokenizer.json", "base"}, {"chat_template.jinja", "base"}}, tensors,
                 "base", DType::kBf16);
  }

  std::string adapter_config() const {
    return adapter_config_text({.base_model = base_.string(), .rank = 3, .alpha = 6, .target_modules = {"q_proj"}});
  }

  void write_adapter(const Tensors& tensors, const std::string& config = "") const {
    write_folder(adapter_, {{kAdapterConfigFile, config.empty() ? adapter_config() : config}}, tensors, "tuned");
  }

  checkpoint::Checkpoint checkpoint(const Tensors& tensors, const std::map<std::string, std::string>& notes = {},
                                    const std::string& config = kTied, bool is_adapter = true) const {
    const fs::path folder = scratch_.path() / "checkpoint-1";
    checkpoint::ShardWriter shard(checkpoint::begin_checkpoint(folder, "id"), 0, "id");
    for (const TensorInfo& tensor : tensors) {
      shard.write(checkpoint::kWeightsSection, tensor, whole(tensor),
                  Patch(whole(tensor), DType::kFp32).fill("tuned" + tensor.name));
    }
    ModelFiles files{{kConfigFile, config}, {"tokenizer.json", "tuned"}};
    if (is_adapter) files[kAdapterConfigFile] = adapter_config();
    checkpoint::commit_checkpoint(folder, "id", {1, DType::kFp32, files, notes}, {shard.finish()});
    return checkpoint::Checkpoint(folder);
  }

  Values merged(const TensorInfo& tensor) const {
    ModelWeights weights(out_);
    return read_all(weights, tensor);
  }

  auto opening() const {
    return [this] { const AdapterFolder adapter(adapter_); };
  }

  ScratchFolder scratch_;
  fs::path base_ = scratch_.path() / "base";
  fs::path adapter_ = scratch_.path() / "adapter";
  fs::path out_ = scratch_.path() / "out";
  merge::LoraMergeSettings in_fp32_{.dtype = DType::kFp32};
};

TEST(AdapterConfig, SurvivesItsText) {
  const std::string text = adapter_config_text({"org/name", "v2", 16, 0.5, 0.25, true, {"q", "v"}, {"lm_head"}});
  const AdapterConfig config = parse_adapter_config(text, "file");
  EXPECT_EQ(adapter_config_text(config), text);
  EXPECT_EQ(config.revision, "v2");
  EXPECT_EQ(config.scale(), 0.125);
  EXPECT_EQ(parse_adapter_config(R"({"peft_type": "LORA", "r": 4})", "file").scale(), 2);
  EXPECT_EQ(parse_adapter_config(config_with(R"("ensure_weight_tying": true)"), "file").rank, 3);
}

TEST(AdapterConfig, RefusesWhatWouldChangeTheResult) {
  for (const auto& [key, value] : std::vector<std::pair<std::string, std::string>>{
           {"peft_type", R"("IA3")"},
           {"task_type", R"("TOKEN_CLS")"},
           {"use_dora", "true"},
           {"rank_pattern", R"({"q": 2})"},
           {"alpha_pattern", R"({"q": 2})"},
           {"bias", R"("all")"},
           {"lora_bias", "true"},
           {"fan_in_fan_out", "true"},
           {"layer_replication", "[[0, 1]]"},
           {"trainable_token_indices", "[0]"},
           {"init_lora_weights", R"("pissa_niter_4")"},
           {"layers_to_transform", "0"},
           {"target_modules", R"(".*")"},
           {"ensure_weight_tying", R"(true, "modules_to_save": ["lm_head"])"},
           {"a_later_variant", "true"},
           {"r", "0"},
           {"r", "2.5"},
           {"lora_dropout", "1"},
           {"lora_alpha", R"("8")"}}) {
    const std::string text = config_with(fmt::format("\"{}\": {}", key, value));
    EXPECT_THAT([&] { parse_adapter_config(text, "file"); }, RefusesWith("file: " + key + " is "));
  }
  EXPECT_THAT([] { parse_adapter_config("[", "file"); }, RefusesWith("JSON"));
}

TEST_F(AdapterTest, TheTensorsDecideWhatAPatternTargetsAndWhatIsSavedWhole) {
  for (const char* targets :
       {R"("target_modules": ".*q_proj")", R"("target_modules": ["q_proj"], "layers_to_transform": 0)"}) {
    write_adapter({kA, kB, kEmbedding}, config_with(targets));
    EXPECT_THAT(AdapterFolder(adapter_).config().target_modules, ElementsAre("model.layers.0.q_proj"));
    EXPECT_THAT(AdapterFolder(adapter_).config().modules_to_save, ElementsAre("model.embed_tokens"));
  }
}

TEST_F(AdapterTest, TensorsThatAreNotPlainLoraAreRefused) {
  EXPECT_THAT(opening(), RefusesWith("has no adapter_config.json"));
  write_adapter({kA, kB, {"model.embed_tokens.lora_embedding_A", {3, 9}}});
  EXPECT_THAT(opening(), RefusesWith("lora_embedding_A"));
  write_adapter({kA});
  EXPECT_THAT(opening(), RefusesWith("lacks " + kB.name));
  write_adapter({kA, {kB.name, {37, 4}}});
  EXPECT_THAT(opening(), RefusesWith("[37, 4]", "r is 3"));
  write_adapter({kA, kB}, config_with(R"("target_modules": ["proj"])"));
  EXPECT_THAT(opening(), RefusesWith("target_modules does not name"));
}

TEST_F(AdapterTest, ALoraCheckpointGivesAnAdapterFolder) {
  merge::merge_checkpoint(checkpoint({kA, kB}), out_, DType::kFp32);
  EXPECT_THAT(names_in(out_),
              ElementsAre(kModelCardFile, kAdapterConfigFile, kAdapterWeightsFile, kModelRecordFile, "tokenizer.json"));
  EXPECT_TRUE(SafetensorsFile(out_ / kAdapterWeightsFile).entries().contains("base_model.model." + kA.name));
  AdapterFolder adapter(out_);
  EXPECT_THAT(adapter.tensors(), ElementsAre(kA, kB));
  EXPECT_EQ(read_all(adapter, kB), values_of(kB, "tuned"));
  EXPECT_THAT([&] { read_all(adapter, {kB.name, {36, 3}}); }, RefusesWith("[36, 3]"));
}

TEST_F(AdapterTest, AnAdapterAndAModelReplaceEachOther) {
  write_folder(base_, {{kAdapterConfigFile, adapter_config()}, {"vocab.json", ""}}, {kA, kB, kHead}, "tuned");
  EXPECT_THAT(names_in(base_), ElementsAre(kModelCardFile, kAdapterConfigFile, kAdapterWeightsFile, "earlier-model",
                                           kModelRecordFile, "vocab.json"));
  write_base({kKey});
  EXPECT_THAT(names_in(base_), ElementsAre(kModelCardFile, "chat_template.jinja", kConfigFile, "earlier-2-model",
                                           "earlier-model", kWeightsFile, kModelRecordFile, "tokenizer.json"));
}

TEST_F(AdapterTest, AMergeRoundsOnceAndDropsWhatIsNoParameter) {
  write_base({kEmbedding, kQuery, kKey, {"model.rotary_emb.inv_freq", {4}}, {"layers.0.attention.bias", {4}}});
  merge::merge_lora_checkpoint(checkpoint({kA, kB}, {}, R"({"tie_word_embeddings": true, "quantization_config": {}})"),
                               out_, {.dtype = DType::kBf16});
  EXPECT_THAT(names_in(out_),
              ElementsAre(kModelCardFile, kConfigFile, kWeightsFile, kModelRecordFile, "tokenizer.json"));
  EXPECT_THAT(ModelWeights(out_).tensors(), ElementsAre(kEmbedding, kKey, kQuery));
  EXPECT_EQ(ModelWeights(out_).dtype(), DType::kBf16);
  EXPECT_THAT(read_file(out_ / kConfigFile), Not(HasSubstr("quantization_config")));
  Values expected = adapted(values_of(kQuery, "base"));
  for (float& value : expected) value = bf16_to_float(float_to_bf16(value));
  EXPECT_EQ(merged(kQuery), expected);
  EXPECT_EQ(merged(kKey), values_of(kKey, "base"));
}

TEST_F(AdapterTest, AQloraMergeStartsFromTheDequantisedWeightsUnlessToldOtherwise) {
  for (const bool twice : {false, true}) {
    const checkpoint::Checkpoint qlora = checkpoint(
        {kA, kB},
        {{merge::kNf4Note, twice ? "double" : "single"}, {merge::kNf4TensorsNote, kKey.name + " " + kQuery.name}});
    merge::merge_lora_checkpoint(qlora, out_, in_fp32_);
    for (const TensorInfo& matrix : {kKey, kQuery}) {
      ModelWeights base(base_);
      Nf4Quantizer quantizer(matrix, twice);
      std::vector<int32_t> words(matrix.rows() * 9);
      const Tensor codes = Tensor::dense(words.data(), DType::kInt32, matrix.rows(), 9);
      quantizer.quantize(base, whole(matrix), codes);
      quantizer.finish();
      Values expected(whole(matrix).size());
      for (int64_t i = 0; i < std::ssize(expected); ++i) {
        const int byte = codes.row<uint8_t>(i / 70)[i % 70 / 2];
        expected[i] = kNf4Codes[i % 2 == 0 ? byte / 16 : byte % 16] * quantizer.scale_of(i / kNf4Block);
      }
      EXPECT_NE(expected, values_of(matrix, "base"));
      EXPECT_EQ(merged(matrix), matrix == kQuery ? adapted(expected) : expected);
    }
    merge::merge_lora_checkpoint(qlora, out_, {.base = merge::MergeBase::kOriginal, .dtype = DType::kFp32});
    EXPECT_EQ(merged(kQuery), adapted(values_of(kQuery, "base")));
  }
}

TEST_F(AdapterTest, MergedRowsDoNotDependOnTheirBand) {
  write_adapter({kA, kB});
  AdapterFolder adapter(adapter_);
  ModelWeights base(base_);
  merge::MergedWeights weights(base, adapter,
                               {.trained = {kA, kB},
                                .embedding = kEmbedding.name,
                                .tied = true,
                                .quantised = {kQuery.name},
                                .format = WeightFormat::kNf4});
  Values in_bands(whole(kQuery).size());
  const Tensor all = Tensor::dense(in_bands.data(), DType::kFp32, kQuery.rows(), kQuery.cols());
  for (const Range rows : {Range{0, 5}, Range{5, 37}}) weights.read(kQuery, {rows, {0, 70}}, all.slice_rows(rows));
  EXPECT_EQ(in_bands, read_all(weights, kQuery));
}

TEST_F(AdapterTest, TrainingOneOfTwoTiedMatricesPartsThem) {
  const auto expect_parted = [&] {
    EXPECT_EQ(merged(kEmbedding), values_of(kEmbedding, "tuned"));
    EXPECT_EQ(merged(kHead), values_of(kEmbedding, "base"));
    EXPECT_THAT(read_file(out_ / kConfigFile), HasSubstr(R"("tie_word_embeddings": false)"));
    fs::remove_all(out_);
  };
  merge::merge_lora_checkpoint(
      checkpoint({kA, kB, kEmbedding}, {{merge::kBaseTiedHeadNote, kHead.name + "=" + kEmbedding.name}},
                 R"({"tie_word_embeddings": false})"),
      out_, {});
  expect_parted();
  write_adapter({kA, kB, kEmbedding});
  merge::merge_lora_folder(adapter_, out_, {});
  expect_parted();
}

TEST_F(AdapterTest, AGrownVocabularyBringsItsRowsItsSizeAndItsTokenizer) {
  const TensorInfo embedding{kEmbedding.name, {11, 70}};
  const TensorInfo head{kHead.name, {11, 70}};
  write_adapter({kA, kB, embedding});
  EXPECT_THAT([&] { merge::merge_lora_folder(adapter_, out_, {}); }, RefusesWith("11 rows", "has 9"));
  write_adapter({kA, kB, embedding, head});
  write_file(adapter_ / "tokenizer.json", "tuned");
  merge::merge_lora_folder(adapter_, out_, {});
  EXPECT_EQ(merged(head), values_of(head, "tuned"));
  EXPECT_THAT(read_file(out_ / kConfigFile), HasSubstr(R"("vocab_size": 11)"));
  EXPECT_EQ(read_file(out_ / "tokenizer.json"), "tuned");
  EXPECT_FALSE(fs::exists(out_ / "chat_template.jinja"));
}

TEST_F(AdapterTest, TheBaseIsTheOneGivenThenTheOneTrainedOnThenTheOneNamed) {
  const fs::path other = scratch_.path() / "other";
  write_folder(other, {{kConfigFile, kTied}}, {kEmbedding, kQuery, kKey}, "other");
  const checkpoint::Checkpoint lora = checkpoint({kA, kB}, {{merge::kBaseFolderNote, other.string()}});
  merge::merge_lora_checkpoint(lora, out_, {.base_model = base_.string()});
  EXPECT_EQ(merged(kKey), values_of(kKey, "base"));
  merge::merge_lora_checkpoint(lora, out_, {});
  EXPECT_EQ(merged(kKey), values_of(kKey, "other"));
  EXPECT_THAT([&] { merge::merge_checkpoint(lora, other, DType::kFp32); }, RefusesWith("belongs to the base model"));
  fs::remove_all(other);
  merge::merge_lora_checkpoint(lora, out_, {});
  EXPECT_EQ(merged(kKey), values_of(kKey, "base"));
}

TEST_F(AdapterTest, AMergeThatCannotBeRightIsRefused) {
  EXPECT_THAT([&] { merge::merge_lora_checkpoint(checkpoint({kQuery}, {}, kTied, false), out_, {}); },
              RefusesWith("whole model"));
  const checkpoint::Checkpoint lora = checkpoint({kA, kB});
  const auto merging = [&] { merge::merge_lora_checkpoint(lora, out_, {}); };
  EXPECT_THAT([&] { merge::merge_lora_checkpoint(lora, out_, {.base = merge::MergeBase::kQuantised}); },
              RefusesWith("QLoRA"));
  EXPECT_THAT([&] { merge::merge_lora_checkpoint(lora, base_, {}); }, RefusesWith("belongs to the base model"));
  write_base({kEmbedding, kKey});
  EXPECT_THAT(merging, RefusesWith("lacks " + kQuery.name, "--model_name_or_path"));
  write_base({kEmbedding, {kQuery.name, {36, 70}}});
  EXPECT_THAT(merging, RefusesWith("[36, 70]", "[37, 70]"));
  write_base({{kEmbedding.name, {8, 70}}, kQuery});
  EXPECT_THAT(merging, RefusesWith("8 tokens"));
  write_base({kEmbedding, kQuery}, R"({"num_hidden_layers": 2})");
  EXPECT_THAT(merging, RefusesWith("num_hidden_layers 2"));
  EXPECT_FALSE(fs::exists(out_));
}

TEST_F(AdapterTest, AdaptersThatPeftWroteMergeIntoTheirModels) {
  for (const std::string family : {"llama", "gemma2", "mixtral"}) {
    AdapterFolder adapter(kModels / (family + "-adapter"));
    EXPECT_THAT(adapter.config().target_modules, testing::Contains("v_proj"));
    merge::merge_lora_folder(kModels / (family + "-adapter"), out_,
                             {(kModels / family).string(), merge::MergeBase::kAuto, DType::kFp32});
    ModelWeights base(kModels / family);
    const Tensors tensors = base.tensors();
    EXPECT_EQ(ModelWeights(out_).tensors(), tensors);
    const std::string module = "model.layers.1.self_attn.v_proj";
    const TensorInfo& matrix = *std::ranges::find(tensors, module + ".weight", &TensorInfo::name);
    const Values expected =
        plus_product(read_all(base, matrix), 2, read_all(adapter, {module + ".lora_B.weight", {matrix.rows(), 8}}),
                     read_all(adapter, {module + ".lora_A.weight", {8, matrix.cols()}}), 8);
    EXPECT_NE(expected, read_all(base, matrix));
    EXPECT_THAT(merged(matrix), testing::Pointwise(testing::FloatNear(1e-6F), expected));
  }
}

}  // namespace
}  // namespace preftune::hf
