#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "data/cells.h"
#include "data/forms_fixture.h"
#include "data/named_templates.h"
#include "support/errors.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;
using testing::ElementsAre;
using testing::IsEmpty;
using enum RowShape;

TEST_F(Forms, PlainRowsThatResembleAFormStayPlain) {
  EXPECT_EQ(texts(R"({"prompt": "{\"from\": \"a\", \"text\": \"b\"}", "completion": " c"})", kCompletion),
            R"(<s>{"from": "a", "text": "b"}| c</s>)");
  EXPECT_EQ(texts(R"({"question": "why?", "replies": ["why? a", "why? b"]})", kRanking), "<s>why?| a</s>| b</s>");
  const ShapedRows labelled = shape(R"({"prompt": "is it?", "completion": " no", "label": "no"})", kCompletion);
  EXPECT_THAT(labelled.rows, IsEmpty());
  EXPECT_THAT(labelled.remarks, ElementsAre(Remark::kUndesirable));
  settings_.assistant_only_loss = true;
  settings_.completion_only_loss = false;
  EXPECT_EQ(texts(R"({"prompt": "is it?", "completion": " no"})", kCompletion), "<s>is it?| no</s>");
}

TEST_F(Forms, EveryPublishedPairIsNamedAndGivesTheSameRow) {
  const std::vector<std::pair<const char*, const char*>> records{
      {"Orca", R"({"system": "", "question": "Q", "chosen": "A", "rejected": "B"})"},
      {"Orca", R"({" Question": "Q", "CHOSEN": "A", "Rejected ": "B"})"},
      {"Argilla", R"({"instruction": "Q", "chosen_response": "A", "rejected_response": "B"})"},
      {"Argilla", R"({"input": "Q", "chosen": "A", "rejected": "B", "generations": ["B", "A"]})"},
      {"Stack Exchange", R"({"question": "Q", "response_j": "A", "response_k": "B"})"},
      {"ShareGPT", R"({"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"},
                       "rejected": {"from": "gpt", "value": "B"}})"},
      {"conversations", R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}],
                            "chosen": "A", "rejected": "B"})"},
      {"WebGPT",
       R"({"question": {"full_text": "Q"}, "answer_0": "B", "score_0": -0.5, "answer_1": "A", "score_1": 0.5})"},
      {"WebGPT",
       R"({"question": "{'full_text': 'Q'}", "answer_0": "A", "score_0": "1", "answer_1": "B", "score_1": "-1"})"},
      {"conversational", R"({"prompt": "[{\"role\": \"user\", \"content\": \"Q\"}]", "chosen": "A", "rejected": "B"})"},
      {"conversational", R"({"prompt": "Q",
         "chosen": "[{'content': 'Q', 'role': 'user'}\n {'content': 'A', 'role': 'assistant'}]",
         "rejected": "[{'content': 'Q', 'role': 'user'}, {'content': 'B', 'role': 'assistant'}]"})"},
  };
  for (const auto& [form, json] : records) {
    EXPECT_EQ(texts(json), kAsked) << json;
    EXPECT_THAT(shape(json).form, testing::HasSubstr(form)) << json;
    const bool has_plain_prompt = Json::parse(json).value("prompt", "") == "Q";
    EXPECT_EQ(texts(json, kPrompt), has_plain_prompt ? "<s>Q" : "<s>[user]Q</s>[assistant]") << json;
  }
}

TEST_F(Forms, ASystemColumnGoesWhereTheTemplateAllows) {
  const char* orca = R"({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"})";
  EXPECT_EQ(texts(orca), kAskedWithSystem);
  encoder_ = make_encoder(
      "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}{{ m.content }};{% endfor %}");
  for (const bool as_messages : {true, false}) {
    mapping_.as_messages = as_messages;
    EXPECT_EQ(texts(orca), "S\n\nQ;|A;</s>|B;</s>");
  }
  encoder_ = make_encoder(nullptr);
  EXPECT_EQ(texts(orca), "<s>S\n\nQ\n\n|A</s>|B</s>");
  EXPECT_THAT(shape(orca).remarks, IsEmpty());
}

TEST_F(Forms, TrlsStringsStayPlainUnlessThereIsASystemMessageOrMessagesAreAskedFor) {
  const char* row = R"({"system": "S", "prompt": "Q", "question": "R", "chosen": "A", "rejected": "B"})";
  EXPECT_EQ(texts(row), kAskedWithSystem);
  EXPECT_EQ(texts(R"({"prompt": "Q", "question": "R", "chosen": "A", "rejected": "B"})"), "<s>Q|A</s>|B</s>");
  EXPECT_EQ(texts(R"({"system": "S", "chosen": "Q: good", "rejected": "Q: bad"})"), "<s>S\n\nQ:| good</s>| bad</s>");
  EXPECT_EQ(texts(R"({"question": "why", "chosen": "Q: why good", "rejected": "Q: why bad"})"),
            "<s>Q: why| good</s>| bad</s>");
  EXPECT_EQ(texts(R"({"instruction": "Q", "output": "A", "text": "QA"})", kCompletion), "<s>|QA</s>");
  EXPECT_EQ(texts(R"({"prompt": "Q", "completion": "[{'role': 'a', 'content': 'b'}]"})", kCompletion),
            "<s>Q|[{'role': 'a', 'content': 'b'}]</s>");
  mapping_.as_messages = true;
  EXPECT_EQ(texts(row), kAskedWithSystem);
  EXPECT_THAT(shape(row).remarks, ElementsAre(Remark::kColumnLeftOut));
}

TEST_F(Forms, ATranscriptIsPlainTextOrTurns) {
  const char* row =
      R"({"chosen": "\n\nHuman: Q\n\nAssistant: a good", "rejected": "\n\nHuman: Q\n\nAssistant: a bad"})";
  EXPECT_EQ(texts(row), "<s>\n\nHuman: Q\n\nAssistant: a| good</s>| bad</s>");
  EXPECT_EQ(texts(row, kPrompt), "<s>\n\nHuman: Q\n\nAssistant:");
  EXPECT_EQ(shape(row).form, "Anthropic HH transcripts");
  mapping_.as_messages = true;
  EXPECT_EQ(texts(row), "<s>[user]Q</s>[assistant]|a good</s>|a bad</s>");
}

TEST_F(Forms, SftTrainsTheChosenAnswerOfEveryPair) {
  const std::string asked = R"({"messages": [{"role": "user", "content": "Q"}], "chosen": "A", "rejected": "B"})";
  EXPECT_THAT([&] { shape(asked, kCompletion); }, RefusesWith("completion=chosen"));
  mapping_.columns = {{"completion", "chosen"}};
  for (const std::string& row :
       {asked, std::string(R"({"question": "Q", "response_j": "A", "response_k": "B"})"),
        std::string(R"({"question": "Q", "answer_0": "B", "answer_1": "A", "score_0": 0, "score_1": 1})")}) {
    EXPECT_EQ(texts(row, kCompletion), "<s>[user]Q</s>[assistant]|A</s>") << row;
  }
  EXPECT_THAT([&] { shape(R"({"prompt": "Q", "output": "A"})", kCompletion); }, RefusesWith("chosen", "missing"));
}

TEST_F(Forms, ANamedCompletionIsTrainedWhateverWholeTextsStandBesideIt) {
  const auto chat = [](const char* answer) {
    return Json::array({Json{{"role", "user"}, {"content", "Q"}}, Json{{"role", "assistant"}, {"content", answer}}});
  };
  mapping_.columns = {{"completion", "chosen"}};
  for (const Json& row : {Json{{"messages", chat("B")}, {"chosen", "A"}, {"rejected", "B"}},
                          Json{{"messages", chat("B")}, {"chosen", chat("A")}, {"rejected", chat("B")}},
                          Json{{"text", "T"}, {"question", "Q"}, {"chosen", "A"}, {"rejected", "B"}}}) {
    EXPECT_EQ(texts(row.dump(), kCompletion), "<s>[user]Q</s>[assistant]|A</s>") << row;
  }
}

TEST_F(Forms, UnansweredMessagesAreThePromptOfAnswersInOtherColumns) {
  const std::string asked = R"({"messages": [{"role": "user", "content": "Q"}], )";
  EXPECT_EQ(texts(asked + R"("answer": "A"})", kCompletion), "<s>[user]Q</s>[assistant]|A</s>");
  EXPECT_EQ(texts(asked + R"("replies": ["A", "B"]})", kRanking), "<s>[user]Q</s>[assistant]|A</s>|B</s>");
}

TEST_F(Forms, AnswersThatOpenWithPartOfTheQuestionDoNotReplaceIt) {
  for (const auto& [question, opening] :
       {std::pair{"Hi!", "Hi! "}, {"Ada King", "Ada King was "}, {"rain", "The rain is "}}) {
    const Json row{
        {"question", question}, {"chosen", opening + std::string("A")}, {"rejected", opening + std::string("B")}};
    EXPECT_THAT(texts(row.dump()), testing::StartsWith(fmt::format("<s>[user]{}</s>", question)));
  }
  EXPECT_EQ(texts(R"({"question": "Hi", "chosen": "Hi A", "rejected": "Hi B"})"),
            "<s>[user]Hi</s>[assistant]|Hi A</s>|Hi B</s>");
  EXPECT_THAT(texts(R"({"instruction": "Fix it:", "input": "I", "chosen": "Fix it: A", "rejected": "Fix it: B"})"),
              testing::StartsWith("<s>[user]Fix it:\n\nI</s>"));
  EXPECT_THAT(texts(R"({"conversations": [{"from": "human", "value": "Hi!"}, {"from": "gpt", "value": "O"},
                        {"from": "human", "value": "Q"}], "chosen": "Hi! A", "rejected": "Hi! B"})"),
              testing::StartsWith("<s>[user]Hi!</s>[assistant]O</s>[user]Q</s>"));
}

TEST_F(Forms, APromptIsNotRepeatedWhereOnlyOneSideHasTheSystemMessage) {
  const auto turn = [](const char* role, const char* text) { return Json{{"role", role}, {"content", text}}; };
  for (const bool is_in_prompt : {true, false}) {
    Json row{{"prompt", Json::array({turn("user", "Q")})},
             {"chosen", Json::array({turn("user", "Q"), turn("assistant", "A")})},
             {"rejected", Json::array({turn("user", "Q"), turn("assistant", "B")})}};
    for (auto&& side : row.items()) {
      if ((side.key() == "prompt") == is_in_prompt) side.value().insert(side.value().begin(), turn("system", "S"));
    }
    EXPECT_EQ(texts(row.dump()), kAskedWithSystem);
  }
}

TEST_F(Forms, ASystemMessageSurvivesEveryFormUnlessItIsDropped) {
  EXPECT_EQ(texts(R"({"system": "S", "question": "Q", "answer_0": "A", "answer_1": "B", "score_0": 1, "score_1": 0})"),
            kAskedWithSystem);
  EXPECT_EQ(texts(R"({"system": "S", "prompt": {"text": "Q", "replies": [{"text": "A", "rank": 0, "replies": []},
                      {"text": "B", "rank": 1, "replies": []}]}})"),
            kAskedWithSystem);
  EXPECT_THAT(texts(R"({"system": "S.", "prompt": "Why say: S. Tell", "chosen": "A", "rejected": "B"})"),
              testing::StartsWith("<s>[system]S.</s>"));
  EXPECT_EQ(texts(R"({"system": "S.", "text": "System: S. User: Q"})", kCompletion), "<s>|System: S. User: Q</s>");
  EXPECT_EQ(
      texts(R"({"system": "S", "prompt": "Human: Q\n\nAssistant:", "chosen": [{"role": "assistant", "content": "A"}],
                      "rejected": [{"role": "assistant", "content": "B"}]})"),
      kAskedWithSystem);
  const char* transcript = R"({"system": "S", "prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": "A", "rejected": "B"})";
  EXPECT_EQ(texts(transcript), "<s>S\n\n\n\nHuman: Q\n\nAssistant:|A</s>|B</s>");
  const char* other = R"({"system": "", "system_prompt": "S", "question": "Q", "chosen": "A", "rejected": "B"})";
  EXPECT_EQ(texts(other), kAskedWithSystem);
  mapping_.as_messages = true;
  EXPECT_EQ(texts(transcript), kAskedWithSystem);
  mapping_.drop_system_message = true;
  EXPECT_EQ(texts(other), "<s>[user]Q</s>[assistant]|A</s>|B</s>");
}

TEST_F(Forms, ARankingOfTranscriptsBecomesMessagesOnRequest) {
  mapping_.as_messages = true;
  EXPECT_EQ(texts(R"({"replies": ["Human: Q\n\nAssistant: A", "Human: Q\n\nAssistant: B"]})", kRanking), kAsked);
  EXPECT_EQ(texts(R"({"prompt": "Human: Q\n\nAssistant:", "chosen": " A", "rejected": " B"})"), kAsked);
}

TEST_F(Forms, SftTakesATranscriptOnce) {
  Json row{{"chosen", "\n\nHuman: Q\n\nAssistant: A"}, {"rejected", "\n\nHuman: Q\n\nAssistant: B"}};
  EXPECT_THAT([&] { shape(row.dump(), kCompletion); }, RefusesWith("dataset_text_field: chosen"));
  row["completion"] = row["chosen"];
  EXPECT_EQ(texts(row.dump(), kCompletion), "<s>\n\nHuman: Q\n\nAssistant:| A</s>");
  mapping_.as_messages = true;
  EXPECT_EQ(texts(row.dump(), kCompletion), "<s>[user]Q</s>[assistant]|A</s>");
  settings_.text_field = "chosen";
  EXPECT_EQ(texts(row.dump(), kCompletion), "<s>|[user]Q</s>[assistant]A</s>");
}

TEST_F(Forms, ASystemMessageIsLeftOutOnlyWhereThePromptAlreadySetsItApart) {
  const auto with_prompt = [&](const char* prompt) {
    return texts(Json{{"system", "French"}, {"prompt", prompt}, {"completion", "A"}}.dump(), kCompletion);
  };
  EXPECT_EQ(with_prompt("Is French hard?"), "<s>[system]French</s>[user]Is French hard?</s>[assistant]|A</s>");
  EXPECT_EQ(with_prompt("French is hard"), "<s>[system]French</s>[user]French is hard</s>[assistant]|A</s>");
  EXPECT_EQ(with_prompt("French\n\nQ:"), "<s>French\n\nQ:|A</s>");
  EXPECT_EQ(with_prompt("<sys> French </sys>Q:"), "<s><sys> French </sys>Q:|A</s>");
}

TEST_F(Forms, ASystemColumnReachesEveryShapeOfRow) {
  const auto chat = [](const char* answer) {
    return Json::array({Json{{"role", "user"}, {"content", "Q"}}, Json{{"role", "assistant"}, {"content", answer}}});
  };
  const auto with_system = [&](Json row, RowShape wanted) {
    row["system"] = "S";
    return texts(row.dump(), wanted);
  };
  const Json replies = Json::array({chat("A"), chat("B")});
  EXPECT_EQ(with_system({{"replies", replies}}, kRanking), kAskedWithSystem);
  EXPECT_EQ(with_system({{"prompt", "Q"}, {"replies", replies}}, kRanking), kAskedWithSystem);
  EXPECT_EQ(with_system({{"replies", Json::array({"Q: good", "Q: bad"})}}, kRanking), "<s>S\n\nQ:| good</s>| bad</s>");
  EXPECT_EQ(with_system({{"completion", chat("A")}, {"label", true}}, kUnpaired),
            "<s>[system]S</s>[user]Q</s>[assistant]|A</s>");
  EXPECT_EQ(with_system({{"prompt", "Q"}, {"text", "Q A"}}, kCompletion), "<s>|S\n\nQ A</s>");
  EXPECT_EQ(with_system({{"prompt", "Q"}, {"chosen", chat("A")}, {"rejected", chat("B")}}, kPrompt),
            "<s>[system]S</s>[user]Q</s>[assistant]");
  settings_.text_field = "dialog";
  EXPECT_EQ(with_system({{"dialog", chat("A")}}, kCompletion), "<s>|[system]S</s>[user]Q</s>[assistant]A</s>");
}

TEST_F(Forms, TheRolesInARankingsRepliesAreRespelt) {
  EXPECT_EQ(texts(R"({"prompt": [{"role": "Human", "content": "Q"}],
                      "replies": [[{"role": "Assistant", "content": "A"}], [{"from": "gpt", "value": "B"}]]})",
                  kRanking),
            "<s>[user]Q</s>[assistant]|A</s>|B</s>");
}

TEST_F(Forms, APictureInAColumnIsRefusedUnlessTheColumnIsLeftOut) {
  const auto with = [](const std::string& column) { return R"({"prompt": "Q", "completion": "A", )" + column + "}"; };
  for (const char* picture : {R"("images": ["a.PNG"])", R"("image": {"bytes": null, "path": "a"})"})
    EXPECT_THAT([&] { shape(with(picture), kCompletion); }, RefusesWith("an image", "dataset_select_columns"));
  for (const char* other : {R"("images": [])", R"("image": null)", R"("image": "python:3.12")"})
    EXPECT_EQ(texts(with(other), kCompletion), "<s>Q|A</s>");
  mapping_.selected = {"prompt", "completion"};
  EXPECT_EQ(texts(with(R"("images": ["a.png"])"), kCompletion), "<s>Q|A</s>");
}

TEST_F(Forms, InstructionsAndDialoguesGiveCompletions) {
  EXPECT_EQ(texts(R"({"instruction": "Q", "input": "I", "output": "A", "history": [["P", "O"]]})", kCompletion),
            "<s>[user]P</s>[assistant]O</s>[user]Q\n\nI</s>[assistant]|A</s>");
  const std::string chat = R"({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}])";
  EXPECT_EQ(texts(chat + R"(, "system": "S"})", kCompletion), "<s>|[system]S</s>[user]Q</s>[assistant]A</s>");
  EXPECT_EQ(texts(chat + R"(, "label": false})", kUnpaired), "<s>[user]Q</s>[assistant]|A</s>");
}

TEST_F(Forms, AQuestionsOtherColumnsReachTheRewardProgram) {
  EXPECT_EQ(shape(R"({"question": "Q", "Answer": 4})", kPrompt).rows.at(0).columns,
            R"({"question":"Q","Answer":4,"prompt":[{"role":"user","content":"Q"}]})");
}

TEST_F(Forms, ATiedComparisonIsDroppedAndAnEmptyAnswerIsKept) {
  const std::string row =
      R"({"question": {"full_text": "Q"}, "answer_0": "A", "answer_1": "", "score_1": 0, "score_0": )";
  encoder_ = make_encoder(nullptr);
  EXPECT_THAT(shape(row + "0}").rows, IsEmpty());
  EXPECT_THAT(shape(row + "0}").remarks, ElementsAre(Remark::kNoPreference));
  EXPECT_EQ(texts(row + "1}"), "<s>Q\n\n|A</s>|</s>");
  EXPECT_THAT(shape(row + "1}").remarks, ElementsAre(Remark::kEmptyAnswer));
}

TEST_F(Forms, ATreeGivesARowForEachRankingWithoutDeletedOrUnrankedReplies) {
  const char* tree = R"({"prompt": {"message_id": "0", "role": "prompter", "text": "Q", "replies": [
    {"text": "C", "rank": 2}, {"text": "X", "rank": 0, "deleted": true}, {"text": "Y", "rank": null},
    {"text": "A", "rank": 0}, {"text": "B", "rank": 1, "replies": [
      {"text": "R", "replies": [{"text": "E", "rank": 1}, {"text": "D", "rank": 0}]},
      {"text": "S", "replies": [{"text": "F"}]}]}]}})";
  encoder_ = make_encoder("{% for m in messages %}{{ m.content }};{% endfor %}");
  EXPECT_EQ(texts(tree, kRanking), "Q;|A;|B;|C;\nQ;B;R;|D;|E;");
  EXPECT_EQ(texts(tree, kPair), "Q;|A;</s>|C;</s>\nQ;B;R;|D;</s>|E;</s>");
  EXPECT_EQ(texts(tree, kCompletion), "Q;|A;</s>\nQ;B;R;|D;</s>\nQ;B;S;|F;</s>");
  EXPECT_EQ(texts(tree, kPrompt), "Q;\nQ;B;R;\nQ;B;S;");
  EXPECT_THAT(shape(tree).remarks, ElementsAre(Remark::kUnrankedReplies));
  EXPECT_THAT([&] { shape(R"({"message_id": "0", "message_tree_id": "0", "text": "Q"})"); },
              RefusesWith("trees.jsonl"));
}

TEST_F(Forms, LabelsMarginsAndScoresAreReadFromText) {
  const auto label = [&](const std::string& value) {
    return shape(R"({"prompt": "Q", "completion": "A", "Label": )" + value + "}", kUnpaired).rows.at(0).desirable;
  };
  for (const char* value : {R"("TRUE")", R"(" 1")", R"("1.0")", "1"}) EXPECT_TRUE(label(value)) << value;
  for (const char* value : {R"("False")", R"("0")", R"("no")", "0"}) EXPECT_FALSE(label(value)) << value;
  for (const char* value : {R"("")", R"("2")", "-1", "0.5"})
    EXPECT_THAT([&] { label(value); }, RefusesWith("\"label\""));
  const auto margin = [&](const std::string& value) {
    return shape(R"({"chosen": "A", "rejected": "B", "margin": ")" + value + "\"}", kRanking).rows.at(0).margin;
  };
  EXPECT_THAT((std::array{margin("0.5"), margin("0,125"), margin("")}), ElementsAre(0.5F, 0.125F, 0));
  for (const char* value : {"1,250", "nan", "1 2"})
    EXPECT_THAT([&] { margin(value); }, RefusesWith("\"margin\"", value));
  EXPECT_EQ(texts(R"({"prompt": "Q", "replies": "['B' 'A']", "scores": "[1. 2.5]"})", kRanking), "<s>Q|A</s>|B</s>");
  EXPECT_THAT([&] { shape(R"({"Chosen": "A", "CHOSEN": "B", "rejected": "C"})"); }, RefusesWith("two columns"));
}

TEST(Cells, PythonsEscapesAreUndone) {
  EXPECT_EQ(structure_in(R"(["it's", 'a "b" \'c\'\n\xa0\U000e0001', None, True])"),
            Json::parse(R"(["it's", "a \"b\" 'c'\n\u00a0\udb40\udc01", null, true])"));
  EXPECT_EQ(structure_in("['a\n\\U000000e9', nan]"), Json::parse(R"(["a\n\u00e9", null])"));
  for (const char* text : {"[1] is a note [2]", "['open]", "{a}"}) EXPECT_TRUE(structure_in(text).is_null()) << text;
}

TEST_F(Forms, AMappingReachesInsideColumnsAndNamesWhatIsMissing) {
  mapping_.columns = {{"prompt", "ask.text"}, {"chosen", "rejected"}, {"rejected", "turns.-1"}};
  mapping_.formats = {{"prompt", "{system}{{{prompt}}} {id}"}};
  EXPECT_EQ(texts(R"({"ask": {"text": "Q"}, "id": 7, "rejected": "A", "turns": ["", "B"]})"), "<s>{Q} 7|A</s>|B</s>");
  EXPECT_THAT([&] { shape(R"({"ask": {}, "rejected": "A"})"); },
              RefusesWith("\"ask.text\"", "the row has ask, rejected"));
  mapping_ = {.formats = {{"prompt", "{input}"}}, .prompt_without_input = "Q"};
  EXPECT_EQ(texts(R"({"input": "", "output": "A"})", kCompletion), "<s>Q|A</s>");
  mapping_ = {
      .columns = {{"messages", "log"}}, .role_field = "who", .content_field = "said", .roles = {{"me", "user"}}};
  EXPECT_EQ(texts(R"({"log": [{"who": "me", "said": "Q"}], "chosen": "A", "rejected": "B"})"), kAsked);
}

TEST_F(Forms, AnAnswerThatEndsItselfIsNotEndedTwice) {
  EXPECT_EQ(texts(R"({"question": "Q", "chosen": "A</s>", "rejected": "B"})"), kAsked);
}

TEST_F(Forms, APromptMayKeepItsStartAndAnswersHaveALimitOfTheirOwn) {
  settings_.limits = {.row = 6, .prompt = 2, .truncation = Truncation::kKeepStart, .answer = 2};
  const char* row = R"({"prompt": "98765", "chosen": "1234", "rejected": "0"})";
  EXPECT_EQ(texts(row), "<s>987|12|0</s>");
  EXPECT_THAT(shape(row).remarks, ElementsAre(Remark::kPromptCut, Remark::kAnswerCut));
}

TEST(NamedTemplates, WriteWhatTheirModelsWereTrainedOn) {
  const Json chat = Json::parse(R"([{"role": "system", "content": "S"}, {"role": "user", "content": "Q"},
                                    {"role": "assistant", "content": "A"}])");
  const std::map<std::string, std::string> expected{
      {"alpaca", "<s>S\n\n### Instruction:\nQ\n\n### Response:\nA</s>"},
      {"ChatML",
       "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"},
      {"gemma-2", "<s><start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"},
      {"llama2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s>"},
      {"mistral", "<s> [INST] S\n\nQ [/INST] A</s>"},
      {"phi-3", "<|system|>\nS<|end|>\n<|user|>\nQ<|end|>\n<|assistant|>\nA<|end|>\n</s>"},
      {"phi_3", "<s><|system|>\nS<|end|>\n<|user|>\nQ<|end|>\n<|assistant|>\nA<|end|>\n"},
      {"zephyr", "<|system|>\nS</s>\n<|user|>\nQ</s>\n<|assistant|>\nA</s>\n"},
      {"{{ messages[1].content }}", "Q"},
  };
  const RowEncoder encoder = make_encoder();
  for (const auto& [name, text] : expected) {
    EXPECT_EQ(text::ChatTemplate(choose_template(name).source, name, encoder.tokenizer()).render(chat, false), text)
        << name;
  }
  EXPECT_THAT([] { choose_template("chat.jinja"); }, RefusesWith("chat.jinja", "not a file", "chatml"));
}

}  // namespace
}  // namespace preftune::data
