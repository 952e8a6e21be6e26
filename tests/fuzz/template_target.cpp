#include <nlohmann/json.hpp>

#include "fuzz/input.h"
#include "fuzz/targets.h"
#include "text/chat_template.h"
#include "text/jinja/budget.h"
#include "text/unicode.h"

namespace preftune::fuzz {
namespace {

using Json = nlohmann::ordered_json;

// A 4,096th of the real budget. So runaway templates end soon, and one that is slow all the same has found work that
// is not counted.
constexpr size_t kBudget = text::jinja::kBudget >> 12;

constexpr const char* kConversation = R"({"messages": [{"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "Où <est> 日本?"}, {"role": "assistant", "content": "East", "n": [1, 2.5, null]}]})";

text::Tokenizer make_tokenizer() {
  const TemporaryFolder folder;
  put_file(folder, "tokenizer.json", R"({"model": {"vocab": {}, "merges": []}})");
  put_file(folder, "tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>"})");
  return text::Tokenizer(folder.path());
}

}  // namespace

void run_template(std::string_view input) {
  static const text::Tokenizer tokenizer = make_tokenizer();
  static const Json usual = Json::parse(kConversation);
  const text::jinja::SmallerBudget budget(kBudget);
  const text::ChatTemplate chat(std::string(take_part(input)), "template", tokenizer);
  const Json given = input.empty() ? Json() : Json::parse(input, nullptr, /*allow_exceptions=*/false);
  const Json& variables = given.contains("messages") ? given : usual;
  std::vector<Range> generated;
  const std::string text = chat.render(variables["messages"], true, variables, &generated);
  require(text::find_invalid_utf8(text) == std::string::npos, "the text is UTF-8");
  require(text.size() <= kBudget, "the budget bounds the text");
  for (const Range block : generated) {
    require(intersect(block, {0, std::ssize(text)}) == block, "a generation block lies in the text");
  }
}

}  // namespace preftune::fuzz
