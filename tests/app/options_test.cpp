#include "app/read_settings.h"
#include "cli/command_line.h"
#include "cli/help.h"
#include "cli/recipe.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace preftune::app {
namespace {

class OptionsTest : public testing::Test {
 protected:
  cli::Options parse(const std::string& recipe, const std::string& flags = "") {
    std::vector<std::string> arguments = split_words(flags);
    arguments.push_back(folder_.write("recipe.yaml", recipe));
    return cli::CommandLine(cli::kTrain, arguments).recipe_and_flags();
  }

  job::TrainSettings settings(const std::string& flags) {
    return train_settings(parse("objective: orpo\nmodel_name_or_path: m\ndataset_name: d\n", flags));
  }

  ScratchFolder folder_;
};

TEST_F(OptionsTest, FlagsWinAndAllSpellingsWork) {
  const cli::Options options =
      parse("learning_rate: 5e-6\nbeta: 0.3\nshuffle: False\nsave_strategy: no\nmax_length: null\n",
            "--beta=.7 --max-steps -1 --eval_file e --eval_on_start no --skip_bad_rows");
  EXPECT_EQ(options.number("learning_rate"), 5e-6);
  EXPECT_EQ(options.number("beta"), 0.7);
  EXPECT_EQ(options.integer("max_steps"), -1);
  EXPECT_EQ(options.text("max_length"), "none");
  EXPECT_EQ(options.text("save_strategy"), "no");
  EXPECT_EQ(options.text("eval_dataset_name"), "e");
  EXPECT_FALSE(options.boolean("shuffle") || options.boolean("eval_on_start"));
  EXPECT_TRUE(options.boolean("skip_bad_rows"));
}

TEST_F(OptionsTest, AListHasThreeSpellings) {
  const auto targets = [](const cli::Options& options) { return split_words(options.text("lora_target_modules")); };
  const auto expected = testing::ElementsAre("q_proj", "fc1");
  EXPECT_THAT(targets(parse("lora_target_modules:\n- q_proj\n- fc1\n")), expected);
  EXPECT_THAT(targets(parse("", "--lora_target_modules q_proj fc1")), expected);
  EXPECT_THAT(targets(parse(cli::recipe_text(parse("", "--lora_target_modules=q_proj,fc1")))), expected);
}

TEST_F(OptionsTest, MistakesAreNamedWithTheirPlace) {
  EXPECT_THAT([&] { parse("beta: 1\nlearnig_rate: 1\n"); }, RefusesWith("recipe.yaml, line 2", "mean learning_rate"));
  EXPECT_THAT([&] { parse("", "--learning 1"); }, RefusesWith("command line", "\"learning\""));
  EXPECT_THAT([&] { parse("beta: 1\nseed: 2\nbeta: 2\n"); }, RefusesWith("line 3", "line 1"));
  EXPECT_THAT([&] { parse("beta: [1, 2]\n"); }, RefusesWith("line 1", "one value"));
  EXPECT_THAT([&] { parse("beta: [1\n"); }, RefusesWith("recipe.yaml", "YAML"));
  EXPECT_THAT([&] { parse("just words"); }, RefusesWith("key: value"));
  EXPECT_THAT([&] { parse("", "--prompt x"); }, RefusesWith("another command"));
  EXPECT_THAT([&] { parse("", "--beta --seed 1"); }, RefusesWith("--beta needs a value"));
  EXPECT_THAT([&] { parse("", "other.yaml"); }, RefusesWith("at most one recipe"));
  for (const char* line : {"beta: nan", "beta: 1x", "max_length: 0", "max_length: 1.5", "max_length: 1e30",
                           "shuffle: 2", "adam_beta2: 1", "save_steps: 0", "save_steps: 2.5", "device: tpu",
                           "zero_stage: 4", "device_memory: 24", "device_memory: GiB", "device_memory: -1GB"}) {
    EXPECT_THAT([&] { parse(line); }, RefusesWith("line 1", "must be")) << line;
  }
}

TEST_F(OptionsTest, WhatWouldBeIgnoredIsRefused) {
  EXPECT_THAT([&] { settings("--top_k 3"); }, RefusesWith("top_k", "grpo"));
  EXPECT_THAT([&] { settings("--eval_steps 2"); }, RefusesWith("eval_steps", "eval_dataset_name"));
  EXPECT_THAT([&] { settings("--max_length 8 --max_prompt_length 8"); }, RefusesWith("no room for a completion"));
  EXPECT_THAT([&] { settings("--load_best_model_at_end"); }, RefusesWith("nothing is evaluated"));
  EXPECT_THAT([&] { settings("--eval_fraction 0.1 --load_best_model_at_end --save_strategy no"); },
              RefusesWith("save_strategy"));
  EXPECT_THAT([&] { settings("--early_stopping_threshold 0.1"); }, RefusesWith("early_stopping_patience"));
  EXPECT_THAT([&] { settings("--min_lr 1e-7 --lr_scheduler_type constant"); }, RefusesWith("never falls"));
  EXPECT_THAT([&] { settings("--min_lr 1"); }, RefusesWith("above learning_rate"));
  EXPECT_THAT([&] { settings("--lr_scheduler_type cosine_with_min_lr"); }, RefusesWith("min_lr_rate"));
  EXPECT_THAT([&] { train_settings(parse("model_name_or_path: m")); },
              RefusesWith("objective is missing", "orpo, dpo"));
}

TEST_F(OptionsTest, TheComputeTypeOfBitsandbytesIsThePrecision) {
  EXPECT_EQ(settings("--bnb_4bit_compute_dtype bfloat16").job.runtime.precision, DType::kBf16);
  EXPECT_THAT([&] { settings("--bnb_4bit_compute_dtype bfloat16 --precision fp32"); },
              RefusesWith("precision is fp32"));
}

TEST_F(OptionsTest, SizesTakeBinaryAndDecimalUnits) {
  EXPECT_EQ(parse("device_memory: 14.5 GiB").bytes("device_memory"), int64_t{29} << 29);
  EXPECT_EQ(parse("device_memory: 80gb").bytes("device_memory"), 80'000'000'000);
  EXPECT_EQ(parse("device_memory: 1000000").bytes("device_memory"), 1'000'000);
}

TEST_F(OptionsTest, TheScheduleTakesTransformersKeys) {
  const job::TrainSettings nested =
      train_settings(parse("objective: sft\nmodel_name_or_path: m\ndataset_name: d\nwarmup_ratio: "
                           "0.1\nlr_scheduler_type: cosine_with_min_lr\n"
                           "lr_scheduler_kwargs:\n  min_lr_rate: 0.5\n"));
  EXPECT_EQ(nested.schedule.last_learning_rate, 1e-5);
  EXPECT_EQ(nested.schedule.warmup_steps, 0.1);
  EXPECT_EQ(settings("--warmup_ratio 0.1 --warmup_steps 7").schedule.warmup_steps, 7);
}

TEST_F(OptionsTest, DefaultsAreTrls) {
  const job::TrainSettings defaults = settings("");
  EXPECT_EQ(defaults.schedule.learning_rate, 1e-6);
  EXPECT_EQ(defaults.job.objective.beta, 0.1);
  EXPECT_EQ(defaults.num_train_epochs, 3);
  EXPECT_EQ(defaults.schedule.kind, optim::ScheduleKind::kLinear);
  EXPECT_EQ(defaults.job.data.limits.prompt, 512);
  EXPECT_EQ(defaults.run.logging.steps, 10);
}

TEST_F(OptionsTest, TheWrittenRecipeReadsBackTheSame) {
  const std::string text =
      cli::recipe_text(parse("output_dir: 'null'\ndataset_name: 'a: b #c'\nsave_strategy: 'no'\n"));
  EXPECT_EQ(cli::recipe_text(parse(text)), text);
  EXPECT_EQ(parse(text).text("output_dir"), "null");
}

TEST(OptionsReference, IsUpToDate) {
  EXPECT_EQ(read_file(PREFTUNE_SOURCE_DIR "/docs/options.md"), cli::options_reference());
}

}  // namespace
}  // namespace preftune::app
