#include <fmt/format.h>

#include "data/forms_fixture.h"
#include "data/named_templates.h"
#include "support/errors.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;
using testing::ElementsAre;
using testing::IsEmpty;
using enum RowShape;

TEST_F(Forms, APromptBesideAlpacasColumnsNeitherShowsTheAnswerNorLosesTheInput) {
  const char* whole = R"({"instruction": "Q", "input": "I", "output": "A", "prompt": "Task: Q\nInput: I\nOutput: A"})";
  EXPECT_EQ(texts(whole, kCompletion), "<s>[user]Q\n\nI</s>[assistant]|A</s>");
  EXPECT_EQ(texts(whole, kPrompt), "<s>[user]Q\n\nI</s>[assistant]");
  EXPECT_EQ(texts(R"({"instruction": "A or B", "output": "B", "prompt": "Say A or B"})", kCompletion),
            "<s>Say A or B|B</s>");
  EXPECT_EQ(texts(R"({"instruction": "Q", "input": "B", "output": "B", "prompt": "Q B"})", kCompletion),
            "<s>Q B|B</s>");
  EXPECT_EQ(texts(R"({"instruction": "Q", "output": "A", "prompt": "Task: Q Output: A</s>"})", kCompletion),
            "<s>[user]Q</s>[assistant]|A</s>");
  const char* apart = R"({"prompt": "Q", "input": "I", "output": " A"})";
  EXPECT_EQ(texts(apart, kCompletion), "<s>Q\n\nI| A</s>");
  EXPECT_EQ(texts(apart, kPrompt), "<s>Q");
  mapping_.columns = {{"prompt", "prompt"}};
  EXPECT_EQ(texts(apart, kCompletion), "<s>Q| A</s>");
}

TEST_F(Forms, RowsWithAnEmptySystemMessageAreWrittenAsTheOthersAre) {
  for (const Json& system : {Json(""), Json()}) {
    Json row{{"system", system}, {"prompt", "Q"}, {"chosen", "A"}, {"rejected", "B"}};
    EXPECT_EQ(texts(row.dump()), kAsked);
    row["prompt"] = "[INST] Q [/INST]";
    EXPECT_EQ(texts(row.dump()), "<s>[INST] Q [/INST]|A</s>|B</s>");
    row["system"] = "S";
    EXPECT_EQ(texts(row.dump()), "<s>S\n\n[INST] Q [/INST]|A</s>|B</s>");
  }
  mapping_.columns = {{"system", "rule"}};
  EXPECT_EQ(texts(R"({"rule": "S", "prompt": "[INST] S\nQ", "completion": "A"})", kCompletion), "<s>[INST] S\nQ|A</s>");
}

TEST_F(Forms, ASystemColumnDoesNotPutAFormattedPromptIntoTheTemplate) {
  mapping_.formats = {{"prompt", "Q: {q} A:"}};
  EXPECT_EQ(texts(R"({"system": "", "q": "why", "completion": " so"})", kCompletion), "<s>Q: why A:| so</s>");
  EXPECT_EQ(texts(R"({"system": "S", "q": "why", "completion": " so"})", kCompletion), "<s>S\n\nQ: why A:| so</s>");
}

TEST_F(Forms, ColumnsThatBelongToThePromptReachIt) {
  const std::vector<std::pair<const char*, const char*>> records{
      {R"({"instruction": "Do", "question": "Q", "answer": "A"})", "[user]Do\n\nQ</s>"},
      {R"({"system": "Do", "instruction": "Do", "input": "Q", "output": "A"})", "[system]Do</s>[user]Q</s>"},
      {R"({"question": "Q", "context": ["C", "D"], "answer": "A"})", "[user]Q\n\nC\n\nD</s>"},
      {R"({"question": "Q: x or y", "choices": ["x", "y"], "answer": "A"})", "[user]Q: x or y</s>"},
      {R"({"instruction": "Do", "query": "Q", "passage": "P", "answer": "A"})", "[user]Do\n\nQ\n\nP</s>"},
      {R"({"prompt": "Q", "messages": [{"role": "user", "content": "Q"}], "response": "A"})", "[user]Q</s>"},
      {R"({"text": "Q", "messages": [{"role": "user", "content": "Q"}], "response": "A"})", "[user]Q</s>"},
      {R"({"system_prompt": null, "prompt": "Q", "completion": "A"})", "[user]Q</s>"},
      {R"({"system_prompt": "S", "prompt": "Q", "completion": "A"})", "[system]S</s>[user]Q</s>"},
      {R"({"prompt": "Q", "response": "A", "history": []})", "[user]Q</s>"},
      {R"({"prompt": "Q", "response": "A", "history": null, "reasoning": "off"})", "[user]Q</s>"},
      {R"({"prompt": "O, P", "response": "A", "history": [["P", "O"]]})", "[user]P</s>[assistant]O</s>[user]O, P</s>"},
      {R"({"instruction": "Do", "question": "Q", "input": "Q", "output": "A"})", "[user]Do\n\nQ</s>"},
      {R"({"system": "", "prompt": "A response:", "completion": "A"})", "[user]A response:</s>"},
      {R"({"system": "", "prompt": "Sort", "input": "[2, 1]", "output": "A"})", "[user]Sort\n\n[2, 1]</s>"},
      {R"({"system": "", "prompt": "Fix C", "input": "C\nf", "output": "A"})", "[user]Fix C\n\nC\nf</s>"},
      {R"({"prompt": "Q", "response": "A", "history": [["P", "O"]]})", "[user]P</s>[assistant]O</s>[user]Q</s>"}};
  for (const auto& [row, prompt] : records) {
    EXPECT_EQ(texts(row, kCompletion), fmt::format("<s>{}[assistant]|A</s>", prompt)) << row;
    EXPECT_THAT(shape(row, kCompletion).remarks, IsEmpty()) << row;
  }
  mapping_.columns = {{"prompt", "instruction"}, {"input", "context"}};
  EXPECT_EQ(texts(R"({"instruction": "Q", "context": "C", "response": " A"})", kCompletion), "<s>Q\n\nC| A</s>");
}

TEST_F(Forms, WhatTheModelWouldNotSeeIsReported) {
  for (const char* row : {R"({"prompt": "Why?", "context": "C", "completion": " A"})",
                          R"({"question": "Q", "context": {"passages": ["C"]}, "answer": "A"})",
                          R"({"question": "Q", "reasoning": "R, so", "answer": "A"})",
                          R"({"question": "Q", "text": "T", "answer": "A"})"}) {
    EXPECT_THAT(shape(row, kCompletion).remarks, ElementsAre(Remark::kColumnLeftOut)) << row;
  }
  EXPECT_THAT(shape(R"({"question": "Q", "reasoning": "R, so", "answer": "A"})", kPrompt).remarks, IsEmpty());
  EXPECT_THAT(shape(R"({"question": "Q", "answer": "rain now", "tools": [{"name": "rain"}]
})",
                    kCompletion)
                  .remarks,
              ElementsAre(Remark::kToolsLeftOut));
  EXPECT_THAT(shape(R"({"question": "Q", "answer": "A", "kto_tag": false})", kCompletion).remarks,
              ElementsAre(Remark::kUndesirable));
  EXPECT_THAT([&] { shape(R"({"question": "Q", "choices": ["x", "Q"], "answer": 1})", kCompletion); },
              RefusesWith("choices", "dataset_formats"));
  EXPECT_THAT([&] { shape(R"({"question": "Q", "A": "x", "B": "y", "answer": "B"})", kCompletion); },
              RefusesWith("{A}"));
  const char* answered = R"({"prompt": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]})";
  EXPECT_THAT([&] { shape(answered, kPrompt); }, RefusesWith("nothing to answer"));
}

TEST_F(Forms, ToolsAndCallsThatTheTemplateHidesAreReported) {
  Json row = Json::parse(R"({"prompt": [{"role": "user", "content": "Q"},
      {"role": "assistant", "content": "", "tool_calls": [{"name": "rain", "arguments": {}}]},
      {"role": "user", "content": "Is there rain?"}]})");
  const auto remarks_under = [&](const char* tools, const char* calls) {
    const std::string source =
        std::string(tools) + "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + calls + "</s>{% endfor %}";
    encoder_ = make_encoder(source.c_str());
    return shape(row.dump(), kPrompt).remarks;
  };
  const char* calls = "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}";
  EXPECT_THAT(remarks_under("", calls), IsEmpty());
  EXPECT_THAT(remarks_under("", ""), ElementsAre(Remark::kToolsLeftOut));
  Json whole{{"messages", row["prompt"]}};
  whole["messages"][1]["weight"] = 0;
  whole["messages"].push_back({{"role", "assistant"}, {"content", "A"}});
  EXPECT_THAT(shape(whole.dump(), kCompletion).remarks, ElementsAre(Remark::kToolsLeftOut));
  row["tools"] = Json::parse(R"([{"name": "rain"}])");
  EXPECT_THAT(remarks_under("", calls), ElementsAre(Remark::kToolsLeftOut));
  EXPECT_THAT(remarks_under("{% if tools %}{{ tools | tojson }}{% endif %}", calls), IsEmpty());
  row["prompt"][0]["content"] = "You may call rain.";
  EXPECT_THAT(remarks_under("", calls), IsEmpty());
}

TEST_F(Forms, WithoutASystemRoleTheMessageOpensTheFirstPart) {
  encoder_ = make_encoder("{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}");
  EXPECT_EQ(
      texts(R"({"system": "S", "prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]})", kPrompt),
      "[user]S\n\nQ</s>");
}

TEST_F(Forms, ANamedTemplateThatEndsEachAnswerDoesNotEndTheLastTwice) {
  encoder_ = make_encoder(choose_template("phi3").source_with_end.c_str());
  EXPECT_THAT(texts(R"({"question": "Q", "answer": "A"})", kCompletion), testing::EndsWith("|A<|end|></s>\n"));
}

TEST_F(Forms, RatingsOrderRepliesAndALinkIsAPicture) {
  EXPECT_EQ(texts(R"({"question": "Q", "responses": ["B", "A"], "ratings": [1, 5]})", kRanking), kAsked);
  EXPECT_THAT([&] { shape(R"({"text": "T", "image": "https://example.com/a.jpg?w=9"})", kCompletion); },
              RefusesWith("image"));
}

}  // namespace
}  // namespace preftune::data
