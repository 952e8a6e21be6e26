#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <set>

#include "data/encoder.h"
#include "data/json_lines.h"
#include "data/row_files.h"
#include "data/row_shapes.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace preftune {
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
  Row row(RowShape wanted, const std::string& json) { return shape(wanted, json).rows.at(0); }

  // The prompt and each answer, with a bar wherever the loss starts or stops within an answer.
  std::vector<std::string> texts(const Row& of) const {
    std::vector<std::string> parts{encoder_.tokenizer().decode(of.prompt, false)};
    for (const Tokens& answer : of.answers) {
      Tokens marked;
      for (size_t i = 0; i < answer.size(); ++i) {
        if (i > 0 && !of.carries_loss.empty() && of.carries_loss[i] != of.carries_loss[i - 1]) {
          marked.push_back(encoder_.tokenizer().id_of("|").value());
        }
        marked.push_back(answer[i]);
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
  const auto scored = [&](const std::string& json) { return texts(encoder_.encode_completion(parse_json_line(json))); };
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

TEST_F(Shapes, GenerationBlocksDecideWhereATemplateHasThem) {
  EXPECT_EQ(assistant_turns("<s>{% for m in messages %}{% if m.role == 'assistant' %}: {% generation %}{{ m.content }}"
                            "{% endgeneration %}{% else %}{{ m.content }}{% endif %};{% endfor %}"),
            "S;Q;:| good|;R;: |東京|;");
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
  const Row prompt = row(kPrompt, R"({"prompt": "9876", "chosen": 1, "key": [4]})");
  EXPECT_THAT(texts(prompt), ElementsAre("876"));
  EXPECT_EQ(prompt.columns, R"({"prompt":"9876","chosen":1,"key":[4]})");
}

TEST(Dataset, AllThatBearsOnTheLossReachesOtherRanksAndTheFingerprint) {
  std::vector<Row> rows(7, Row{{1}, {{2, 3}}});
  rows[1].margin = 1;
  rows[2].ranked = true;
  rows[3].desirable = false;
  rows[4].carries_loss = {true, false};
  rows[5].carries_loss = {false, true};
  rows[6].columns = "{}";
  std::set<std::string> fingerprints;
  for (const Row& row : rows) {
    const Dataset sent{.rows = {row}};
    Dataset received;
    received.append_serialized(sent.serialize());
    EXPECT_EQ(received.fingerprint(), sent.fingerprint());
    fingerprints.insert(sent.fingerprint());
  }
  EXPECT_EQ(fingerprints.size(), rows.size());
}

TEST(Dataset, OfEachThousandPairsTheRejectedAnswersComeLast) {
  std::vector<Row> rows;
  rows.reserve(2004);
  for (int64_t i = 0; i < 2004; ++i) rows.push_back({.line = i / 2 + 1, .desirable = i % 2 == 0});
  part_pairs(rows);
  std::vector<int64_t> seen;
  for (const size_t i : {0, 999, 1000, 1999, 2000, 2001, 2002, 2003}) {
    seen.push_back(rows.at(i).desirable ? rows[i].line : -rows[i].line);
  }
  EXPECT_THAT(seen, ElementsAre(1, 1000, -1, -1000, 1001, 1002, -1001, -1002));
}

class Splits : public testing::Test {
 protected:
  void write(const std::string& name, int count, const std::string& last = "") {
    std::string text;
    for (int i = 0; i < count; ++i) text += "{\"prompt\": \"a\", \"chosen\": \"1\", \"rejected\": \"2\"}\n";
    std::filesystem::create_directories((folder_.path() / name).parent_path());
    folder_.write(name, text + last);
  }

  std::multiset<int64_t> lines(Part part, int parts = 1) const {
    std::multiset<int64_t> found;
    const RowFiles files(settings_, part);
    for (int i = 0; i < parts; ++i) {
      for (const Row& row : files.read(encoder_, i, parts).rows) found.insert(row.line);
    }
    return found;
  }

  ScratchFolder folder_;
  RowEncoder encoder_ = make_encoder();
  DatasetSettings settings_{.limits = {8, 4}, .train_file = folder_.path()};
};

TEST_F(Splits, ShardsAreReadAsOneFileAndNamedInErrors) {
  write("data/train-00000-of-00002.jsonl", 2, "\n");
  write("data/train-00001-of-00002.jsonl", 3);
  write("data/train_prefs-00000-of-00001.jsonl", 9);
  write(".cache/train.jsonl", 9);
  write("test/part-0.jsonl", 1);
  settings_.test_split = "test";
  for (const int parts : {1, 2, 7}) EXPECT_THAT(lines(Part::kTraining, parts), ElementsAre(1, 2, 4, 5, 6));
  EXPECT_THAT(lines(Part::kHeldOut), ElementsAre(1));
  write("data/train-00001-of-00002.jsonl", 0, "{}");
  EXPECT_THAT([&] { lines(Part::kTraining); }, RefusesWith("train-00001-of-00002.jsonl, line 1:"));
  settings_.test_split = "dev";
  EXPECT_THAT([&] { lines(Part::kHeldOut); }, RefusesWith("\"dev\"", "test, train, train_prefs", "dataset_test_split"));
  write("other/train.jsonl", 1);
  EXPECT_THAT([&] { lines(Part::kTraining); }, RefusesWith("other/train.jsonl", "Name the folder of one"));
}

TEST_F(Splits, AFractionIsDrawnByTheSeedAndKeepsAPairTogether) {
  write("train.jsonl", 100);
  settings_.shape = kUnpaired;
  settings_.eval_fraction = 0.07;
  const auto held_out = lines(Part::kHeldOut);
  EXPECT_EQ(held_out.size(), 14U);
  EXPECT_EQ(lines(Part::kHeldOut, 3), held_out);
  const auto training = lines(Part::kTraining, 4);
  for (int64_t line = 1; line <= 100; ++line) {
    EXPECT_EQ(training.count(line), held_out.contains(line) ? 0U : 2U) << line;
  }
  settings_.eval_fraction = 7;
  EXPECT_EQ(lines(Part::kHeldOut), held_out);
  settings_.seed = 1;
  EXPECT_NE(lines(Part::kHeldOut), held_out);
  settings_.eval_fraction = 100;
  EXPECT_THAT([&] { lines(Part::kTraining); }, RefusesWith("eval_fraction", "none for training"));
}

}  // namespace
}  // namespace preftune
