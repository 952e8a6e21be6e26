#include "hf/model_config.h"

#include <cmath>

#include "support/errors.h"

namespace preftune::hf {
namespace {

// Later keys replace earlier ones.
spec::ModelSpec parse(const std::string& more) {
  return parse_model_config(R"({"model_type": "llama", "vocab_size": 10, "hidden_size": 48, "intermediate_size": 20,
                                "num_hidden_layers": 1, "num_attention_heads": 6)" +
                                more + "}",
                            "config.json");
}

TEST(ModelConfig, AbsentAndNullKeysTakeTheFamilysDefaults) {
  const spec::ModelSpec config = parse(R"(, "head_dim": null, "rope_scaling": null, "pad_token_id": null)");
  EXPECT_EQ(config.attentions()[0].kv_heads, 6);
  EXPECT_EQ(config.attentions()[0].head_size, 8);
  EXPECT_EQ(config.attentions()[0].rope.theta, 1e4);
  EXPECT_FALSE(config.tied_head);
  EXPECT_FALSE(config.padding_token);
}

TEST(ModelConfig, BothSpellingsOfTheRotationAgree) {
  const auto rope = [](const std::string& more) { return parse(more).attentions()[0].rope; };
  const auto old_style = rope(R"(, "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2})");
  EXPECT_EQ(old_style, rope(R"(, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500})"));
  EXPECT_NE(old_style, rope(R"(, "rope_theta": 500)"));
  EXPECT_NE(old_style, rope(R"(, "rope_scaling": {"type": "linear", "factor": 2})"));
}

TEST(ModelConfig, LongRopeHoldsAsFarAsItsShortFactorsDo) {
  const auto with_long = [](const std::string& factors) {
    return parse(R"(, "max_position_embeddings": 4096, "original_max_position_embeddings": 16, "rope_scaling":
        {"type": "longrope", "original_max_position_embeddings": 32, "short_factor": [2, 2, 2, 2], "long_factor": )" +
                 factors + "}");
  };
  EXPECT_EQ(with_long("[2, 3, 4, 5]").longest_text, 16);
  const spec::ModelSpec alike = with_long("[2, 2, 2, 2]");
  EXPECT_FALSE(alike.longest_text);
  EXPECT_THAT(alike.attentions()[0].rope.pair_factors, testing::Each(2));
  EXPECT_DOUBLE_EQ(alike.attentions()[0].rope.amplitude, std::sqrt(3));  // 4096 / 16 is 16 squared.
}

TEST(ModelConfig, AFamilyThatIsNotSupportedIsNamedLikeLlama) {
  EXPECT_EQ(family_or_llama(kOpenAssistantType).names.head, "embed_out");
  EXPECT_EQ(family_or_llama("olmo").classifier_class, "OlmoForSequenceClassification");
  EXPECT_EQ(family_or_llama("olmo").names.head, "lm_head");
}

TEST(ModelConfig, BothReadingsOfATiedHeadAgreeInEveryFamily) {
  const std::string sizes = R"("vocab_size": 10, "hidden_size": 256, "intermediate_size": 8, "num_hidden_layers": 2,
                               "num_attention_heads": 32)";
  for (const auto& [type, family] : model_families()) {
    for (const char* tied : {"", R"("tie_word_embeddings": true,)", R"("tie_word_embeddings": false,)"}) {
      const std::string text =
          family.language_model_class.ends_with("ForCausalLM") ? sizes : R"("text_config": {)" + sizes + "}";
      const std::string config = fmt::format(R"({{"model_type": "{}", {} {}}})", type, tied, text);
      EXPECT_EQ(ties_head({{kConfigFile, config}}), parse_model_config(config, type).tied_head) << config;
    }
  }
}

TEST(ModelConfig, GemmaThreeTakesMostOfItsShapeFromDefaults) {
  const spec::ModelSpec model = parse_model_config(R"({"model_type": "gemma3", "text_config": {"hidden_size": 2560,
      "num_hidden_layers": 34, "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8}}})",
                                                   "");
  EXPECT_EQ(model.vocabulary, 262208);
  EXPECT_EQ(model.positions, 131072);
  const std::vector<spec::AttentionSpec> layers = model.attentions();
  for (size_t i = 0; i < layers.size(); ++i) {
    const bool full = i % 6 == 5;
    EXPECT_EQ(layers[i].window, full ? 0 : 1024);
    EXPECT_EQ(layers[i].rope.theta, full ? 1e6 : 1e4);
    EXPECT_EQ(layers[i].rope.factor, full ? 8 : 1);
  }
}

spec::ModelSpec parse_gemma4(const std::string& more) {
  return parse_model_config(R"({"model_type": "gemma4_text", "num_hidden_layers": 14)" + more + "}", "config.json");
}

TEST(ModelConfig, GemmaFourReadsBothSpellingsOfItsFullLayers) {
  const std::string sizes = R"({"head_dim": 64, "num_key_value_heads": 2})";
  for (const std::string& spelling :
       {std::string(R"("global_head_dim": 64, "num_global_key_value_heads": 2)"),
        fmt::format(R"("per_layer_config": {{"05": {0}, "11": {0}, "13": {0}}})", sizes)}) {
    const std::vector<spec::AttentionSpec> layers =
        parse_gemma4(R"(, "attention_k_eq_v": true, )" + spelling).attentions();
    for (size_t i = 0; i < layers.size(); ++i) {
      const bool full = i % 6 == 5 || i == 13;  // The last layer always is.
      EXPECT_EQ(layers[i].window, full ? 0 : 512);
      EXPECT_EQ(layers[i].head_size, full ? 64 : 256);
      EXPECT_EQ(layers[i].kv_heads, full ? 2 : 4);
      EXPECT_EQ(layers[i].rope.unrotated_pairs, full ? 24 : 0);
      EXPECT_EQ(layers[i].v.empty(), full);
    }
  }
  EXPECT_EQ(parse_gemma4(R"(, "num_global_key_value_heads": 2)").attentions()[5].kv_heads, 4);
  EXPECT_EQ(parse_gemma4(R"(, "per_layer_config": {})").attentions()[5].head_size, 256);
}

TEST(ModelConfig, GemmaFourRefusesWhatItCannotHonourByKey) {
  const auto parsing = [](const char* more) { return [more] { parse_gemma4(std::string(", ") + more); }; };
  EXPECT_NO_THROW(parsing(R"("use_bidirectional_attention": "vision")")());
  EXPECT_THAT(parsing(R"("use_bidirectional_attention": "all")"), RefusesWith("use_bidirectional_attention", "vision"));
  EXPECT_THAT(parsing(R"("per_layer_config": {"1": {"intermediate_size": 8}})"),
              RefusesWith("intermediate_size", "per_layer_config"));
  EXPECT_THAT(parsing(R"("per_layer_config": {"14": {}})"), RefusesWith("per_layer_config", "numbers of layers"));
  EXPECT_THAT(parsing(R"("per_layer_config": {"13": {"head_dim": 8}}, "num_kv_shared_layers": 1)"),
              RefusesWith("per_layer_config", "11 and 13"));
  EXPECT_THAT(parsing(R"("num_kv_shared_layers": 14)"), RefusesWith("num_kv_shared_layers", "below"));
  EXPECT_THAT(parsing(R"("num_kv_shared_layers": 10)"), RefusesWith("num_kv_shared_layers", "each kind"));
  EXPECT_THAT(parsing(R"("vocab_size_per_layer_input": 9)"), RefusesWith("vocab_size_per_layer_input", "at least"));
  EXPECT_THAT(parsing(R"("rope_parameters": {"rope_theta": 9})"), RefusesWith("rope_parameters", "sliding_attention"));
  EXPECT_THAT(parsing(R"("enable_moe_block": true, "num_experts": 4)"), RefusesWith("top_k_experts", "missing"));
}

TEST(ModelConfig, WhatCannotBeHonouredIsRefusedByName) {
  const auto parsing = [](const char* more) { return [more] { parse(more); }; };
  EXPECT_THAT(parsing(R"(, "model_type": "bert")"), RefusesWith("config.json", "bert", "llama"));
  EXPECT_THAT(parsing(R"(, "hidden_size": "48")"), RefusesWith("hidden_size", "whole number"));
  EXPECT_THAT(parsing(R"(, "num_attention_heads": 0)"), RefusesWith("num_attention_heads", "positive"));
  EXPECT_THAT(parsing(R"(, "vocab_size": null)"), RefusesWith("vocab_size", "missing"));
  EXPECT_THAT(parsing(R"(, "num_key_value_heads": 4)"), RefusesWith("num_key_value_heads", "divisor"));
  EXPECT_THAT(parsing(R"(, "head_dim": 7)"), RefusesWith("head_dim", "even"));
  EXPECT_THAT(parsing(R"(, "hidden_act": "relu")"), RefusesWith("hidden_act", "silu"));
  EXPECT_THAT(parsing(R"(, "rope_scaling": {"rope_type": "axial"})"), RefusesWith("axial", "llama3"));
  EXPECT_THAT(parsing(R"(, "rope_scaling": {"type": "su", "short_factor": [1, 2, 3]})"),
              RefusesWith("short_factor", "4 positive"));
  EXPECT_THAT(parsing(R"(, "rope_scaling": {"type": "su", "short_factor": [1, 2, 3, 0]})"),
              RefusesWith("short_factor", "4 positive"));
  EXPECT_THAT(parsing(R"(, "quantization_config": {})"), RefusesWith("quantized"));
  EXPECT_THAT(parsing(R"(, "num_hidden_layers": 2000000000)"), RefusesWith("num_hidden_layers", "at most"));
  EXPECT_THAT(parsing(R"(, "model_type": "gemma3")"), RefusesWith("text_config", "an object"));
  EXPECT_THAT(parsing(R"(, "model_type": "gemma3", "text_config": {"model_type": "gemma3"})"),
              RefusesWith("dense text"));
  EXPECT_THAT(parsing(R"(, "model_type": "olmo3", "rope_parameters": {"rope_theta": 500})"),
              RefusesWith("full_attention"));
  EXPECT_THAT(parsing(R"(, "model_type": "smollm3", "num_key_value_heads": 2, "no_rope_layers": [])"),
              RefusesWith("no_rope_layers", "each layer"));
  EXPECT_THAT(parsing(","), RefusesWith("config.json", "valid JSON"));
}

}  // namespace
}  // namespace preftune::hf
