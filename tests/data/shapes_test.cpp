#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <set>

#include "data/encoder.h"
#include "data/files/json_lines.h"
#include "data/row_shapes.h"
#include "support/errors.h"

namespace preftune::data {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using enum RowShape;

constexpr const char* kChat = R"({"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"},
  {"role": "assistant", "content": "good"}, {"role": "user", "content": "R"}, {"role": "assistant", "content": "東京"}]})";

class Shapes : public testing::Test {
 protected:
  ShapedRows shape(RowShape wanted, const std::string& json) {
    settings_.shape = wanted;
    return shape_rows(parse_json_line(json), encoder_, settings_);
  }
  Example row(RowShape wanted, const std::string& json) { return shape(wanted, json).rows.at(0); }

  // The prompt and each answer, with a bar wherever the loss starts or stops within an answer.
  std::vector<std::string> texts(const Example& of) const {
    std::vector<std::string> parts{encoder_.tokenizer().decode(of.prompt, false)};
    for (const Completion& answer : of.completions) {
      Tokens marked;
      for (size_t i = 0; i < answer.size(); ++i) {
        if (i > 0 && answer.has_loss_at(i) != answer.has_loss_at(i - 1)) {
          marked.push_back(encoder_.tokenizer().id_of("|").value());
        }
        marked.push_back(answer.tokens[i]);
      }
      parts.push_back(encoder_.tokenizer().decode(marked, false));
    }
    return parts;
  }

  std::string assistant_turns(const char* chat_template, const char* json = kChat) {
    encoder_ = make_encoder(chat_template);
    settings_.assistant_only_loss = true;
    return texts(row(kCompletion, json)).at(1);
  }

  RowEncoder encoder_ = make_encoder();
  DatasetSettings settings_{.limits = {1024, 512}};
};

TEST_F(Shapes, ScoresAndRanksOrderRepliesAndOnlyTheFirstOfATieStays) {
  const std::string start = R"({"prompt": "why:", "responses": [" a", " b", " c", " d"], )";
  const ShapedRows scored = shape(kRanking, start + R"("scores": [1, 7.5, 1, 3]})");
  EXPECT_THAT(texts(scored.rows.at(0)), ElementsAre("<s>why:", " b</s>", " d</s>", " a</s>"));
  EXPECT_TRUE(scored.rows[0].ranked);
  EXPECT_THAT(scored.remarks, ElementsAre(Remark::kTiedReplies));
  settings_.max_replies = 2;
  EXPECT_THAT(texts(row(kRanking, start + R"("ranks": [3, 2, 0, 1]})")), ElementsAre("<s>why:", " c</s>", " d</s>"));
  const ShapedRows level = shape(kRanking, start + R"("ranks": [0, 0, 0, 0]})");
  EXPECT_THAT(level.rows, IsEmpty());
  EXPECT_THAT(level.remarks, ElementsAre(Remark::kTiedReplies, Remark::kSingleReply));
  EXPECT_THAT([&] { shape(kRanking, start + R"("scores": [1, 2]})"); }, RefusesWith("\"scores\"", "4"));
}

TEST_F(Shapes, AnImplicitPromptIsWhatAllRepliesShare) {
  EXPECT_THAT(texts(row(kRanking, R"({"replies": ["the job is fast", "the job is bad", "the jobs"]})")),
              ElementsAre("<s>the", " job is fast</s>", " job is bad</s>", " jobs</s>"));
}

TEST_F(Shapes, ACutAnswerKeepsTheTokenWhereItsRewardIsRead) {
  const std::string pair = R"({"prompt": "a", "chosen": "1234567", "rejected": "1234568", "margin": 0.5})";
  settings_.limits = {6, 3};
  const ShapedRows cut = shape(kRanking, pair);
  EXPECT_THAT(texts(cut.rows.at(0)), ElementsAre("<s>a", "123</s>", "123</s>"));
  EXPECT_THAT(cut.remarks, ElementsAre(Remark::kAnswerCut, Remark::kIdenticalOnceCut));
  EXPECT_EQ(cut.rows[0].margin, 0.5F);
  EXPECT_THAT(texts(row(kPair, pair)), ElementsAre("<s>a", "1234", "1234"));
}

TEST_F(Shapes, ATextToScoreHasTheTokensOfTraining) {
  const auto scored = [&](const std::string& json) {
    return texts(encoder_.encode_row(RowRenderer(parse_json_line(json), encoder_.chat_format()).only_text()));
  };
  EXPECT_THAT(scored(R"({"prompt": "why: ", "completion": "good"})"), ElementsAre("<s>why:", " good</s>"));
  EXPECT_THAT(scored(R"({"text": "why: good"})"), ElementsAre("<s>", "why: good</s>"));
  const std::string question = R"({"role": "user", "content": "Q"})";
  const auto expected = ElementsAre("<s>[user]Q</s>[assistant]", "A</s>");
  EXPECT_THAT(scored(R"({"completion": "A", "prompt": [)" + question + "]}"), expected);
  EXPECT_THAT(scored(R"({"messages": [)" + question + R"(, {"role": "assistant", "content": "A"}]})"), expected);
  EXPECT_THAT([&] { scored(R"({"prompt": "Q"})"); }, RefusesWith("\"completion\"", "the row has prompt"));
}

TEST_F(Shapes, ALongTextKeepsItsFirstMaxLengthTokens) {
  settings_.limits = {8, 4};
  EXPECT_THAT(texts(row(kCompletion, R"({"text": "9876543210"})")), ElementsAre("<s>", "9876543"));
  settings_.completion_only_loss = false;
  EXPECT_THAT(texts(row(kCompletion, R"({"prompt": "98", "completion": "7"})")), ElementsAre("<s>", "987</s>"));
}

TEST_F(Shapes, AssistantTurnsAreFoundWithTheirEnds) {
  EXPECT_EQ(assistant_turns(kTemplate), "[system]S</s>[user]Q</s>[assistant]|good</s>|[user]R</s>[assistant]|東京</s>");
}

TEST_F(Shapes, GenerationBlocksDecideIfTheyHoldTheEndToken) {
  const auto with_block = [&](const std::string& block) {
    return assistant_turns(("<s>{% for m in messages %}{% if m.role == 'assistant' %}:" + block +
                            "{% else %}{{ m.content }}{% endif %};{% endfor %}")
                               .c_str());
  };
  EXPECT_EQ(with_block("{% generation %}{{ m.content }}</s>{% endgeneration %}"), "S;Q;:|good</s>|;R;:|東京</s>|;");
  EXPECT_EQ(with_block("{% generation %}{{ m.content }}{% endgeneration %}</s>"), "S;Q;:|good</s>;|R;:|東京</s>;");
  EXPECT_THAT([&] { assistant_turns("{% set x %}{% generation %}A{% endgeneration %}{% endset %}{{ messages }}"); },
              RefusesWith("generation block"));
}

TEST_F(Shapes, AssistantTurnsAreFoundWhereTheLastTurnIsWrittenDifferently) {
  EXPECT_EQ(assistant_turns("<s>{% for m in messages %}<pad>{% if loop.last and m.role == 'assistant' %}(){% endif %}"
                            "{{ m.content }};{% endfor %}{{ '<pad>' if add_generation_prompt else '</s>' }}"),
            "<pad>S;<pad>Q;<pad>|good;|<pad>R;<pad>|()東京;</s>");
}

TEST_F(Shapes, ARowWhoseScoredTokensAreAllCutIsDropped) {
  settings_.assistant_only_loss = true;
  settings_.limits = {12, 6};
  const ShapedRows cut = shape(kCompletion, kChat);
  EXPECT_THAT(cut.rows, IsEmpty());
  EXPECT_THAT(cut.remarks, ElementsAre(Remark::kNothingScored));
  EXPECT_THAT([&] { shape(kCompletion, R"({"text": "a"})"); }, RefusesWith("assistant_only_loss", "conversation"));
}

TEST_F(Shapes, APromptKeepsItsNewestTokensAndItsWholeRow) {
  settings_.limits = {1024, 3};
  const Example prompt = row(kPrompt, R"({"prompt": "9876", "chosen": 1, "key": [4]})");
  EXPECT_THAT(texts(prompt), ElementsAre("876"));
  EXPECT_EQ(prompt.columns, R"({"prompt":"9876","chosen":1,"key":[4]})");
}

}  // namespace
}  // namespace preftune::data
