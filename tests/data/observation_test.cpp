#include "data/observation.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "data/encoder.h"

namespace preftune::data {
namespace {

std::string after(const std::string& body, const Conversation& messages, const char* end_token = "</s>") {
  const std::string source =
      "{% for m in messages %}" + body + "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}";
  return observation_text(*make_encoder(source.c_str()).chat_format(), messages, nullptr, end_token);
}

constexpr const char* kPlain = "[{{ m.role }}]{{ m.content }}</s>\n";

TEST(Observation, FollowsTheEndTokenAndClosesATurnThatHasNone) {
  const Conversation messages{{.role = "tool", .text = "a</s>b"}, {.role = "user", .text = "c"}};
  EXPECT_EQ(after(kPlain, messages), "\n[tool]a</s>b</s>\n[user]c</s>\n[assistant]");
  EXPECT_EQ(after(kPlain, {}), "\n[assistant]");
  EXPECT_EQ(after(kPlain, {}, "<pad>"), "\n[assistant]");
  EXPECT_EQ(after(kPlain, {}, ""), "</s>\n[assistant]");
}

TEST(Observation, IsRightWhereATemplateRewritesEarlierTurns) {
  EXPECT_EQ(after("[{{ m.role }}]{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}</s>",
                  {{.role = "user", .text = "c"}}),
            "[user]c</s>[assistant]");
}

TEST(Observation, NamesTheCallAndSurvivesAnIdThatTheTemplateRefuses) {
  const std::string body =
      "{% for c in m.tool_calls or [] %}{{ raise_exception('id') if c.id | length != 9 }}{{ c.function | tojson }}"
      "{% endfor %}{{ m.name ~ ':' ~ m.tool_call_id ~ ':' if m.role == 'tool' }}{{ m.content }}</s>";
  const auto result = [](const char* id) {
    return Conversation{{.role = "tool", .text = "7", .fields = {{"name", "add"}, {"tool_call_id", id}}}};
  };
  EXPECT_EQ(after(body, result("abcdefghi")), "add:abcdefghi:7</s>[assistant]");
  EXPECT_EQ(after(body, result("x")), "add:call00000:7</s>[assistant]");
}

TEST(Observation, ARoleThatTheTemplateLeavesOutIsRefused) {
  EXPECT_THAT([] { after("{{ m.content ~ '</s>' if m.role != 'tool' }}", {{.role = "tool", .text = "7"}}); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("role is \"tool\"")));
}

}  // namespace
}  // namespace preftune::data
