#include "rl/response.h"

#include <gtest/gtest.h>

namespace preftune::rl {
namespace {

std::string split(const char* prompt, const char* completion) {
  static const text::Tokenizer tokenizer(PREFTUNE_SOURCE_DIR "/tests/conformance/models/llama");
  const auto response = split_response(tokenizer, tokenizer.encode(prompt, true), tokenizer.encode(completion, false));
  return response ? response->reasoning + "|" + response->content : "none";
}

TEST(Response, ReasoningIsSetApartWhoeverOpensIt) {
  EXPECT_EQ(split("model\n", "<|channel>thought\nIt is 41 + 1.\n<channel|>42</s>"), "It is 41 + 1.|42");
  EXPECT_EQ(split("assistant\n<think>\n", "so\n</think>\n\n42</s>"), "so|42");
  EXPECT_EQ(split("model\n", "<|channel>thought\nIt is 42, or"), "It is 42, or|");
  EXPECT_EQ(split("model\n<|channel>thought\n<channel|>", "42</s>"), "none");
  EXPECT_EQ(split("model\n", "Write <think> first."), "none");
}

TEST(Response, OnlyAConversationsCompletionBecomesAMessage) {
  EXPECT_EQ(with_response(R"({"prompt":[],"completion":"so42"})", {"so", "42"}),
            R"({"prompt":[],"completion":{"reasoning_content":"so","content":"42"}})");
  EXPECT_EQ(with_response(R"({"prompt":"Q","completion":"so42"})", {"so", "42"}),
            R"({"prompt":"Q","completion":"so42"})");
}

}  // namespace
}  // namespace preftune::rl
