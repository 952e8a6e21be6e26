#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "data/cutting.h"
#include "data/encoder.h"
#include "data/row_shapes.h"
#include "support/errors.h"
#include "support/examples.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;
using testing::ElementsAre;

// The prompt, the chosen and the rejected answer, as the model sees them.
std::vector<std::string> parts(const char* json, const RowEncoder& encoder = make_encoder()) {
  const Example row = shape_rows(Json::parse(json), encoder, {{1024, 512}}).rows.front();
  return {encoder.tokenizer().decode(row.prompt, false),
          encoder.tokenizer().decode(row.completions[kChosen].tokens, false),
          encoder.tokenizer().decode(row.completions[kRejected].tokens, false)};
}

TEST(RowEncoder, StringsGetOneStartAndOneEndToken) {
  EXPECT_THAT(parts(R"({"prompt": "<s>why:", "chosen": " good</s>", "rejected": ""})"),
              ElementsAre("<s>why:", " good</s>", "</s>"));
}

TEST(RowEncoder, ASpaceThatJoinsOneAnswerLeavesThePromptOfBoth) {
  EXPECT_THAT(parts(R"({"prompt": "why: ", "chosen": "good", "rejected": "?"})"),
              ElementsAre("<s>why:", " good</s>", " ?</s>"));
}

TEST(RowEncoder, AnImplicitPromptEndsBetweenWords) {
  EXPECT_THAT(parts(R"({"chosen": "the rank is fast", "rejected": "the rank is fat"})"),
              ElementsAre("<s>the rank is", " fast</s>", " fat</s>"));
  EXPECT_THAT(parts(R"({"chosen": "the job", "rejected": "the job is bad"})"),
              ElementsAre("<s>the job", "</s>", " is bad</s>"));
  const Json row = Json::parse(R"({"chosen": "東京は大", "rejected": "東京は天"})");
  EXPECT_EQ(RowRenderer(row, nullptr).prompt_with({&row["chosen"], &row["rejected"]}).prompt, "東京は");
}

TEST(RowEncoder, EveryFormOfAConversationGivesTheSameRow) {
  const auto expected = ElementsAre("<s>[user]Q</s>[assistant]", "A</s>", "B</s>");
  const std::string question = R"({"role": "user", "content": "Q"})";
  const std::string reordered = R"({"content": "Q", "role": "user"})";
  const std::string a = R"({"role": "assistant", "content": "A"})";
  const std::string b = R"({"role": "assistant", "content": "B"})";
  const std::string answers = R"("chosen": [)" + a + R"(], "rejected": [)" + b + "]}";
  const std::string whole = R"("chosen": [)" + question + "," + a + R"(], "rejected": [)" + reordered + "," + b + "]}";
  const std::string as_list = R"({"prompt": [)" + question + "],";
  for (const std::string& row : {as_list + answers, as_list + whole, "{" + whole, R"({"prompt": "Q",)" + whole,
                                 R"({"prompt": "Q",)" + answers, as_list + R"("chosen": "A", "rejected": "B"})"}) {
    EXPECT_THAT(parts(row.c_str()), expected) << row;
  }
}

TEST(RowEncoder, SharedHistoryWithToolCallsIsAllPrompt) {
  const std::string history = R"({"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [{"name": "f"}]},
                                 {"role": "tool", "content": "7"}, {"role": "assistant", "content": )";
  EXPECT_THAT(parts((R"({"chosen": [)" + history + R"("A"}], "rejected": [)" + history + R"("B"}]})").c_str()),
              ElementsAre("<s>[user]Q</s>[assistant]f</s>[tool]7</s>[assistant]", "A</s>", "B</s>"));
}

TEST(RowEncoder, AGenerationPromptThatFinishedTurnsLackCostsNoText) {
  const RowEncoder encoder = make_encoder(
      "{% for m in messages %}{{ m.content }};{% endfor %}{% if add_generation_prompt %}<think>{% endif %}");
  EXPECT_THAT(parts(R"({"prompt": [{"role": "user", "content": "Q"}], "chosen": "AB", "rejected": "CD"})", encoder),
              ElementsAre("Q;", "AB;</s>", "CD;</s>"));
}

TEST(RowEncoder, AMessageThatTheTemplateLeavesOutIsRefused) {
  const RowEncoder encoder = make_encoder("{% for m in messages if m.role != 'tool' %}{{ m.content }};{% endfor %}");
  const char* row = R"({"prompt": [{"role": "system", "content": "S"}, {"role": "tool", "content": "7"}],
                        "chosen": "A", "rejected": "B"})";
  EXPECT_THAT([&] { parts(row, encoder); }, RefusesWith("message 2", "\"tool\""));
}

TEST(RowEncoder, SaysWhatIsWrongWithARow) {
  const auto encoding = [](const char* json) { return [json] { parts(json); }; };
  EXPECT_THAT(encoding(R"({"prompt": "", "chosen": "", "reject": ""})"),
              RefusesWith("\"rejected\" is missing", "prompt, chosen, reject"));
  EXPECT_THAT(encoding(R"({"chosen": 1, "rejected": ""})"), RefusesWith("\"chosen\"", "number"));
  EXPECT_THAT(encoding(R"({"chosen": null, "rejected": ""})"), RefusesWith("\"chosen\"", "null"));
  EXPECT_THAT(encoding(R"({"chosen": [], "rejected": []})"), RefusesWith("no messages"));
  EXPECT_THAT(encoding(R"({"chosen": [{"who": "gpt"}], "rejected": ""})"), RefusesWith("message 1", "role"));
  EXPECT_THAT(encoding(R"({"chosen": [{"role": "a", "content": ""}], "rejected": ""})"), RefusesWith("a string and"));
  EXPECT_THAT(encoding(R"({"chosen": [{"role": "a", "content": ""}], "rejected": [{"role": "a", "content": ""}]})"),
              RefusesWith("do not begin with the same message"));
  EXPECT_THAT(
      [] {
        parts(R"({"prompt": [{"role": "a", "content": ""}], "chosen": "", "rejected": ""})", make_encoder(nullptr));
      },
      RefusesWith("no chat template"));
  EXPECT_THAT([] { parts(R"({"chosen": "a good", "rejected": "a"})", make_encoder(nullptr, 100)); },
              RefusesWith("only 100 embeddings"));
}

std::vector<size_t> lengths_after_cut(size_t prompt, size_t chosen, size_t rejected) {
  Example row = example_of(Tokens(prompt), {Tokens(chosen), Tokens(rejected)});
  row.prompt.back() = row.completions[kRejected].tokens.front() = 1;
  const Cuts cuts = cut_to_fit(row, {.row = 32, .prompt = 16});
  EXPECT_EQ(row.prompt.back() + row.completions[kRejected].tokens.front(), 2) << "the tokens at the seam stay";
  EXPECT_EQ(cuts.prompt, row.prompt.size() < prompt);
  EXPECT_EQ(cuts.answer, row.completions[kRejected].size() < rejected);
  return {row.prompt.size(), row.completions[kChosen].size(), row.completions[kRejected].size()};
}

TEST(CutToFit, TakesFromThePromptFirstAndFromEachAnswerOnItsOwn) {
  EXPECT_THAT(lengths_after_cut(20, 3, 12), ElementsAre(20, 3, 12));
  EXPECT_THAT(lengths_after_cut(40, 3, 5), ElementsAre(27, 3, 5));
  EXPECT_THAT(lengths_after_cut(5, 3, 100), ElementsAre(5, 3, 27));
  EXPECT_THAT(lengths_after_cut(40, 3, 100), ElementsAre(16, 3, 16));
}

}  // namespace
}  // namespace preftune::data
