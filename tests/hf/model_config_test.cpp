#include "spec/model_spec.h"

#include <cmath>

#include "support/errors.h"

namespace preftune::model {
namespace {

// Later keys replace earlier ones.
ModelSpec parse(const std::string& more) {
  return parse_model_config(R"({"model_type": "llama", "vocab_size": 10, "hidden_size": 48, "intermediate_size": 20,
                                "num_hidden_layers": 1, "num_attention_heads": 6)" +
                                more + "}",
                            "config.json");
}

TEST(ModelSpec, AbsentAndNullKeysTakeTheFamilysDefaults) {
  const ModelSpec config = parse(R"(, "head_dim": null, "rope_scaling": null, "pad_token_id": null)");
  EXPECT_EQ(config.attention.kv_heads, 6);
  EXPECT_EQ(config.attention.head_size, 8);
  EXPECT_EQ(config.rotary.theta, 1e4);
  EXPECT_FALSE(config.tied_head);
  EXPECT_FALSE(config.padding_token);
}

TEST(ModelSpec, BothSpellingsOfTheRotationAgree) {
  const auto table = [](const std::string& more) { return rotary_table(parse(more).rotary, 5); };
  const auto old_style = table(R"(, "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2})");
  EXPECT_EQ(old_style, table(R"(, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500})"));
  EXPECT_NE(old_style, table(R"(, "rope_theta": 500)"));
  EXPECT_NE(old_style, table(R"(, "rope_scaling": {"type": "linear", "factor": 2})"));
}

TEST(ModelSpec, LongRopeHoldsAsFarAsItsShortFactorsDo) {
  const auto with_long = [](const std::string& factors) {
    return parse(R"(, "max_position_embeddings": 4096, "original_max_position_embeddings": 16, "rope_scaling":
        {"type": "longrope", "original_max_position_embeddings": 32, "short_factor": [2, 2, 2, 2], "long_factor": )" +
                 factors + "}");
  };
  EXPECT_EQ(with_long("[2, 3, 4, 5]").longest_text, 16);
  const ModelSpec alike = with_long("[2, 2, 2, 2]");
  EXPECT_FALSE(alike.longest_text);
  RotarySpec linear = parse(R"(, "rope_scaling": {"type": "linear", "factor": 2})").rotary;
  linear.amplitude = std::sqrt(3);  // 4096 / 16 is 16 squared.
  EXPECT_THAT(rotary_table(alike.rotary, 5), testing::Pointwise(testing::FloatEq(), rotary_table(linear, 5)));
}

TEST(ModelSpec, AWrittenFolderTakesItsNamesFromTheTable) {
  using testing::FieldsAre;
  EXPECT_THAT(family_outline("gemma2"), FieldsAre("Gemma2", "model.embed_tokens", "lm_head", true));
  EXPECT_THAT(family_outline(hf::kOpenAssistantType), FieldsAre("GPTNeoX", "gpt_neox.embed_in", "embed_out", false));
  EXPECT_THAT(family_outline("olmo"), FieldsAre("Olmo", "model.embed_tokens", "lm_head", false));
}

TEST(ModelSpec, WhatCannotBeHonouredIsRefusedByName) {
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
  EXPECT_THAT(parsing(R"(, "quantization_config": {})"), RefusesWith("quantised"));
  EXPECT_THAT(parsing(","), RefusesWith("config.json", "valid JSON"));
}

}  // namespace
}  // namespace preftune::model
