#include "app/read_settings.h"
#include "cli/data_options.h"
#include "cli/dialects/dialect.h"
#include "cli/dialects_fixture.h"
#include "cli/objective_options.h"
#include "cli/recipe.h"
#include "support/errors.h"

namespace preftune::cli {
namespace {

TEST_F(DialectsTest, FilesOfOtherKindsAreNamedAsSuch) {
  EXPECT_THAT([&] { parse("model_name_or_path: m\nstage: sft\nfinetuning_type: lora\n"); },
              RefusesWith("LLaMA-Factory", "stage, finetuning_type"));
  EXPECT_THAT([&] { parse("small: {learning_rate: 1}\nlarge: {learning_rate: 2}\n"); },
              RefusesWith("several recipes (small, large)"));
  EXPECT_THAT([&] { parse("- seed: 1\n- seed: 2\n"); }, RefusesWith("several recipes (line 1, line 2)"));
}

TEST_F(DialectsTest, TheWrittenRecipeNeedsNoTranslation) {
  for (const char* recipe : {kAxolotl, kHandbook, "{base_model: m, lora_r: 4, datasets: [{path: a, type: alpaca}]}"}) {
    const std::string text = recipe_text(parse(recipe, "--chat_template {{a}}:#\"b"));
    const Options again = parse(text);
    EXPECT_EQ(said_, "");
    EXPECT_EQ(recipe_text(again), text);
    EXPECT_NO_THROW(app::train_settings(again));
  }
  // Only a dropout that the user chose is worth the warning that DPO disables it.
  const Options rerun = parse(recipe_text(parse("{objective: dpo, model_name_or_path: m, use_peft: true}")));
  EXPECT_FALSE(app::model_settings(rerun).lora.given.contains("lora_dropout"));
}

std::string utf16(const std::string& ascii, bool big_endian) {
  std::string bytes = big_endian ? "\xFE\xFF" : "\xFF\xFE";
  for (const char letter : ascii) bytes += big_endian ? std::string{'\0', letter} : std::string{letter, '\0'};
  return bytes;
}

TEST_F(DialectsTest, ARecipeMeansTheSameHoweverItIsSaved) {
  const std::string clean = "output_dir: out\nlr_scheduler_kwargs:\n  min_lr: 1e-7\nseed: 1000\n";
  const std::string expected = recipe_text(parse(clean));
  for (const std::string& saved : std::initializer_list<std::string>{
           "\uFEFF" + clean, "---\n" + clean + "---\n", clean + "...\n\x1A", "# caf\xE9\n" + clean,
           "output_dir: out\r\nlr_scheduler_kwargs:\r\n\tmin_lr:\t1e-7\r\nseed: 1000",
           "output_dir: out\rlr_scheduler_kwargs:\r  min_lr: 1e-7\rseed: 1000\r",
           "output_dir: out\nlr_scheduler_kwargs:\n\u00A0\u00A0min_lr:\u00A01e-7\nseed: 1000\n",
           "common: &base {seed: 1, output_dir: out}\n<<: *base\nseed: 1000\nmin-lr: 1e-7\n",
           R"({"output_dir":"out","lr_scheduler_kwargs":{"min_lr":1e-7},"seed":1000,"max_steps":null})"}) {
    EXPECT_EQ(recipe_text(parse(saved)), expected) << saved;
  }
}

TEST_F(DialectsTest, BadAndOversizedYamlIsRefused) {
  std::string laughs = "a0: &a0 [x, x]\n";
  for (int i = 1; i < 30; ++i) laughs += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  for (const auto& test : std::initializer_list<std::pair<std::string, const char*>>{
           {laughs, "aliases expanded"},
           {"a: " + std::string(100, '[') + std::string(100, ']'), "32 deep"},
           {"a: &a [*a]", "its own anchor"},
           {std::string(2 << 20, '#'), "larger than"},
           {"output_dir: \"out\nseed: 1\n", "never closed"},
           {"datasets:\n- path: a\n  path: b\n", "line 3: path is already set on line 2"},
           {"seed: 1\nspecial_tokens: {eos_token:<s>}\n", "line 2: eos_token:<s> is read as a key with no value"},
           {"chat_template_kwargs: {thinking=false}\n", "line 1: thinking=false is read as a key with no value"},
           {"seed: 1\n---\nseed: 2\n", "several recipes"},
           {utf16("seed: 1\n", false), "UTF-16"},
           {utf16("seed: 1\n", true), "UTF-16"},
           {"```yaml\nseed: 1\n```", "line 1: a Markdown fence"},
           {"output_dir: “out”", "typographic quote"},
           {"output_dir: out\u00A0", "no-break space"},
           {"output_dir: caf\xE9", "UTF-8"},
           {",", "stray"}}) {
    EXPECT_THAT([&] { parse(test.first); }, RefusesWith("recipe.yaml", test.second)) << test.second;
  }
}

}  // namespace
}  // namespace preftune::cli
