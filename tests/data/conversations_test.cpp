#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "data/encoder.h"
#include "data/row_shapes.h"
#include "support/errors.h"

namespace preftune::data {
namespace {

using Json = nlohmann::ordered_json;
using enum RowShape;
using testing::ElementsAre;
using testing::IsEmpty;

Json turn(const char* role, Json content, const Json& more = Json::object()) {
  Json message{{"role", role}, {"content", std::move(content)}};
  message.update(more);
  return message;
}
Json user(Json content) { return turn("user", std::move(content)); }
Json assistant(Json content, const Json& more = Json::object()) { return turn("assistant", std::move(content), more); }

Json calling(Json arguments, int count = 1) {
  const Json call{{"type", "function"}, {"function", {{"name", "tide"}, {"arguments", std::move(arguments)}}}};
  return {{"tool_calls", Json::array_t(count, call)}};
}

std::string chat(const std::string& body = "{{ m.content }}", const std::string& opening = "") {
  return "{% for m in messages %}[{{ m.role }}]" + body + "</s>{% endfor %}{% if add_generation_prompt %}[assistant]" +
         opening + "{% endif %}";
}

constexpr const char* kWithCalls =
    "{{ m.content | trim }}{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}";

class Conversations : public testing::Test {
 protected:
  void use(const std::string& source) { encoder_ = make_encoder(source.c_str()); }

  ShapedRows shape(RowShape wanted, const Json& record) {
    settings_.shape = wanted;
    return shape_rows(record, encoder_, settings_);
  }

  // The prompt and the first answer, with what is trained between bars.
  std::string shown(RowShape wanted, const Json& record) {
    const Example row = shape(wanted, record).rows.at(0);
    const int32_t bar = encoder_.tokenizer().id_of("|").value();
    Tokens tokens = row.prompt;
    bool is_trained = false;
    for (size_t i = 0; !row.completions.empty() && i < row.completions[0].size(); ++i) {
      const bool carries = row.completions[0].has_loss_at(i);
      if (std::exchange(is_trained, carries) != carries) tokens.push_back(bar);
      tokens.push_back(row.completions[0].tokens[i]);
    }
    if (is_trained) tokens.push_back(bar);
    return encoder_.tokenizer().decode(tokens, false);
  }

  std::string trained(const Json::array_t& messages) {
    settings_.assistant_only_loss = true;
    return shown(kCompletion, {{"messages", messages}});
  }

  static Json pair(const Json::array_t& prompt, const Json& chosen = assistant("A")) {
    return {{"prompt", prompt}, {"chosen", Json::array({chosen})}, {"rejected", Json::array({assistant("B")})}};
  }

  RowEncoder encoder_ = make_encoder(chat().c_str());
  DatasetSettings settings_{.limits = {1024, 512}};
};

TEST_F(Conversations, PartsAreJoinedAndAnImageIsRefused) {
  const Json parts = Json::parse(R"([{"type": "text", "text": "wh", "image": null}, {"type": "text", "text": "y"}])");
  const char* expected = "[user]why</s>[assistant]|why</s>|";
  EXPECT_EQ(trained({user(parts), assistant(parts)}), expected);
  use(chat("{% for part in m.content %}{{ part.text }}{% endfor %}"));
  EXPECT_EQ(trained({user("why"), assistant(parts)}), expected);
  EXPECT_THAT([&] { trained({user(Json::parse(R"([{"type": "image"}])")), assistant("A")}); },
              RefusesWith("message 1", "\"image\""));
}

TEST_F(Conversations, CallsAreTheSameHoweverTheyAreSpelt) {
  const char* expected = R"([user]Q</s>[assistant]|tide{"port": "Brest"}</s>|)";
  for (const std::string body :
       {kWithCalls,
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}"
        "{% endfor %}",
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.name + c.arguments | tojson }}{% endfor %}",
        "{% if m.content is none %}tide{{ m.tool_calls[0].function.arguments | tojson }}"
        "{% else %}{{ m.content }}{% endif %}"}) {
    use(chat(body));
    for (const Json& arguments : {Json{{"port", "Brest"}, {"day", nullptr}}, Json(R"({"port":"Brest"})")}) {
      EXPECT_EQ(trained({user("Q"), assistant(nullptr, calling(arguments))}), expected) << body;
    }
  }
  EXPECT_THAT([&] { trained({user("Q"), assistant("", calling("{port"))}); }, RefusesWith("message 2", "arguments"));
}

TEST_F(Conversations, AConversationGoesOnAfterACall) {
  use(chat(kWithCalls));
  EXPECT_EQ(
      trained({user("Q"), assistant("so", calling(Json::object())), turn("Function", {{"m", 4}}), assistant("A")}),
      R"([user]Q</s>[assistant]|sotide{}</s>|[tool]{"m": 4}</s>[assistant]|A</s>|)");
}

TEST_F(Conversations, WhatATemplateCannotShowIsRefused) {
  const Json port{{"port", "Brest"}};
  const auto refuses = [&](const Json& answer, const char* lack) {
    EXPECT_THAT([&] { shape(kPair, pair({user("tide at port Brest, so")}, answer)); },
                RefusesWith("message 2", lack, "chat_template"));
  };
  refuses(assistant("", calling(port)), "its tool call");
  refuses(assistant("A", {{"reasoning", "so"}}), "its reasoning");
  use(chat("{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content }}{% endif %}"));
  refuses(assistant("", calling(port, 2)), "its tool call 2");
  refuses(assistant("t", calling(port)), "both the text and the tool call");
}

TEST_F(Conversations, ReasoningGoesUnderTheNameThatTheTemplateReads) {
  for (const std::string read : {"reasoning_content", "thinking", "reasoning"}) {
    use(chat("{{ m." + read + " }}{{ m.content }}"));
    for (const char* given : {"reasoning_content", "thinking", "reasoning"}) {
      EXPECT_EQ(trained({user("Q"), assistant("A", {{given, "so "}})}), "[user]Q</s>[assistant]|so A</s>|");
    }
  }
}

TEST_F(Conversations, ReasoningThatIsStrippedFromEarlierTurnsIsTrained) {
  use(chat("{% if loop.last and m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"));
  const Json::array_t turns{user("Q"), assistant("A", {{"thinking", "one"}}), user("R"),
                            assistant("B", {{"thinking", "two"}})};
  EXPECT_EQ(trained(turns),
            "[user]Q</s>[assistant]|<think>one</think>A</s>|[user]R</s>[assistant]|<think>two</think>B</s>|");
  // A prompt is as the model is served it.
  EXPECT_EQ(shown(kPair, pair({turns[0], turns[1], turns[2]}, turns[3])),
            "[user]Q</s>[assistant]A</s>[user]R</s>[assistant]|<think>two</think>B</s>|");
}

TEST_F(Conversations, ReasoningThatIsAlwaysStrippedFollowsTheOpening) {
  use(chat("{{ m.content.split('</think>')[-1] }}", "<think>\n"));
  for (const Json& answer : {assistant("<think>\nso\n</think>\n\nA"), assistant("so\n</think>\n\nA"),
                             assistant("A", {{"reasoning_content", "so"}})}) {
    EXPECT_EQ(shown(kPair, {{"prompt", Json::array({user("Q")})},
                            {"chosen", Json::array({answer})},
                            {"rejected", Json::array({assistant("<think>no</think>B")})}}),
              "[user]Q</s>[assistant]<think>\n|so\n</think>\n\nA</s>|");
  }
}

// As the first templates of Gemma 4 do. Without thinking, their opening may hold an empty thought.
TEST_F(Conversations, ReasoningThatIsShownOnlyBesideACallGoesIntoTheTemplatesOwnChannel) {
  for (const char* opening : {"", "<|channel>thought\n<channel|>"}) {
    use(
        chat("{% if m.reasoning and m.tool_calls %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
             "{{ m.content.split('<channel|>')[-1] }}",
             opening));
    for (const Json& answer : {assistant("A", {{"thinking", "so"}}), assistant("<|channel>thought\nso\n<channel|>A")}) {
      EXPECT_EQ(trained({user("Q"), answer, user("R"), assistant("B")}),
                *opening == 0
                    ? "[user]Q</s>[assistant]|<|channel>thought\nso\n<channel|>A</s>|[user]R</s>[assistant]|B</s>|"
                    : "[user]Q</s>[assistant]<|channel>thought\n|so\n<channel|>A</s>|[user]R</s>[assistant]|B</s>|");
    }
  }
}

TEST_F(Conversations, SpacesThatATemplateTrimsAreNoLoss) {
  use(chat("{{ m.content | trim }}"));
  EXPECT_EQ(trained({user("\u3000Q\u00A0"), assistant("A\u00A0"), user(" "), assistant("")}),
            "[user]Q</s>[assistant]|A</s>|[user]</s>[assistant]|</s>|");
}

TEST_F(Conversations, ASpaceThatNoPromptEndsWithIsTrained) {
  use("{% for m in messages %}{{ '[' ~ m.content ~ ']' if m.role == 'user' else ' ' ~ m.content ~ '</s>' }}{% endfor "
      "%}");
  EXPECT_EQ(trained({user("Q"), assistant("7")}), "[Q]| 7</s>|");
}

TEST_F(Conversations, MarkedTurnsAreContext) {
  for (const Json& mark : {Json{{"weight", 0}}, Json{{"train", false}}, Json{{"weight", 0.0}, {"train", nullptr}}}) {
    EXPECT_EQ(shown(kCompletion, {{"messages", {user("Q"), assistant("A", mark), user("R"), assistant("B")}}}),
              "[user]Q</s>[assistant]A</s>[user]R</s>[assistant]|B</s>|");
    EXPECT_THAT([&] { shape(kPair, pair({user("Q")}, assistant("A", mark))); }, RefusesWith("message 2", "marked"));
  }
  Json excluded = user("Q");
  excluded["weight"] = 0;
  EXPECT_EQ(shown(kCompletion, {{"messages", {excluded, assistant("A")}}}), "[user]Q</s>[assistant]|A</s>|");
  EXPECT_THAT([&] { trained({user("Q"), assistant("A", {{"weight", 0.5}})}); }, RefusesWith("\"weight\"", "0.5"));
}

TEST_F(Conversations, AnAnswerThatTheTemplateLeavesOpenIsClosedExceptForARewardModel) {
  use("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]{% "
      "endif %}");
  EXPECT_EQ(shown(kPair, pair({user("Q")})), "[user]Q[assistant]|A</s>|");
  EXPECT_EQ(shown(kRanking, pair({user("Q")})), "[user]Q[assistant]|A|");
  EXPECT_EQ(trained({user("Q"), assistant("A")}), "[user]Q[assistant]|A</s>|");
}

TEST_F(Conversations, ASystemMessageThatOnlyAPromptShowsIsKept) {
  use("{% for m in messages if m.role != 'system' %}[{{ m.role }}]{% if loop.last and m.role == 'user' and "
      "messages[0].role == 'system' %}{{ messages[0].content }}:{% endif %}{{ m.content }}</s>{% endfor %}"
      "{% if add_generation_prompt %}[assistant]{% endif %}");
  EXPECT_EQ(shown(kPair, pair({turn("system", "S"), user("Q")})), "[user]S:Q</s>[assistant]|A</s>|");
}

TEST_F(Conversations, ToolsAndVariablesMayBeText) {
  use("{{ tools | tojson }}{{ mood }}" + chat());
  Json record = pair({user("Q")});
  record["tools"] = R"([{"name": "tide"}])";
  record["chat_template_kwargs"] = R"({"mood": "glad"})";
  const char* expected = R"([{"name": "tide"}]glad[user]Q</s>[assistant]|A</s>|)";
  EXPECT_EQ(shown(kPair, record), expected);
  record["tools"] = Json::parse(R"([{"name": "tide", "description": null}])");
  EXPECT_EQ(shown(kPair, record), expected);
}

TEST_F(Conversations, ACutDropsOldExchangesAndThenShortensTheQuestion) {
  const Json record = pair({turn("system", "S"), user("1"), assistant("2"), user("3"), assistant("4"), user("56789")});
  const auto cut_by = [&](int64_t tokens, Truncation truncation = Truncation::kKeepEnd) {
    settings_.limits = {1024, 512};
    const Example whole = shape(kPair, pair({turn("system", "S"), user("56789")})).rows.at(0);
    settings_.limits = {std::ssize(whole.prompt) + std::ssize(whole.completions[0]) - tokens, 1, truncation};
    return shown(kPair, record);
  };
  EXPECT_EQ(cut_by(-25), "[system]S</s>[user]3</s>[assistant]4</s>[user]56789</s>[assistant]|A</s>|");
  EXPECT_EQ(cut_by(0), "[system]S</s>[user]56789</s>[assistant]|A</s>|");
  EXPECT_EQ(cut_by(2), "[system]S</s>[user]789</s>[assistant]|A</s>|");
  EXPECT_EQ(cut_by(2, Truncation::kKeepStart), "[system]S</s>[user]567</s>[assistant]|A</s>|");
  settings_.limits = {12, 6};
  EXPECT_THAT(shape(kPair, record).rows, IsEmpty());
  EXPECT_THAT(shape(kPair, record).remarks, ElementsAre(Remark::kNoRoom));
}

TEST_F(Conversations, AWholePromptIsKeptOrItsRowIsDropped) {
  settings_.limits = {6, 3, Truncation::kKeepPrompt};
  EXPECT_EQ(shown(kPair, {{"prompt", "1234"}, {"chosen", "567"}, {"rejected", "8"}}), "<s>1234|5|");
  EXPECT_THAT(shape(kPair, {{"prompt", "12345"}, {"chosen", "6"}, {"rejected", "7"}}).remarks,
              ElementsAre(Remark::kNoRoom));
}

TEST_F(Conversations, RowsBeyondTheModelsPositionsAreNoted) {
  settings_.positions = 4;
  EXPECT_THAT(shape(kCompletion, {{"text", "12"}}).remarks, IsEmpty());
  EXPECT_THAT(shape(kCompletion, {{"text", "123"}}).remarks, ElementsAre(Remark::kBeyondPositions));
}

TEST_F(Conversations, SftTakesNoBadAnswerAndTheBestOfATree) {
  for (const Json& label : {Json(false), Json(0), Json("no")}) {
    EXPECT_THAT(shape(kCompletion, {{"messages", {user("Q"), assistant("A")}}, {"label", label}}).rows, IsEmpty());
  }
  EXPECT_EQ(shown(kCompletion, {{"prompt", "Q"}, {"completion", "A"}, {"label", true}}), "<s>Q|A</s>|");
  EXPECT_EQ(shown(kCompletion, {{"text", "A"}, {"label", 0}}), "<s>|A</s>|");
  EXPECT_EQ(shown(kCompletion, Json::parse(R"({"message_id": "1", "text": "Q", "replies": [{"text": "B", "rank": 1},
                                               {"text": "A", "rank": 0}]})")),
            "[user]Q</s>[assistant]|A</s>|");
}

}  // namespace
}  // namespace preftune::data
