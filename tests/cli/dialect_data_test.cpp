#include "app/read_settings.h"
#include "cli/data_options.h"
#include "cli/dialects/dialect.h"
#include "cli/dialects_fixture.h"
#include "cli/objective_options.h"
#include "cli/recipe.h"
#include "support/errors.h"

namespace preftune::cli {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

TEST_F(DialectsTest, TheHandbookMixesTrainingSplitsAndHoldsOutTestSplitsWhole) {
  const data::DatasetSettings data = app::train_settings(parse(kHandbook, "", kPlan)).job.data;
  const auto parts = [](const std::vector<data::DataSource>& sources) {
    std::vector<std::string> texts;
    texts.reserve(sources.size());
    for (const data::DataSource& one : sources)
      texts.push_back(fmt::format("{} {} {}", one.name, one.split, one.fraction));
    return texts;
  };
  EXPECT_THAT(parts(data.training), ElementsAre("org/one train_a 0.5", "org/two train_a 2"));
  EXPECT_THAT(parts(data.held_out), ElementsAre("org/one test_a 1", "org/two test_a 1"));
  const data::DatasetSettings mixture = dataset_settings(
      parse("dataset_mixture: {datasets: [{id: a/b, split: x, weight: 0.1, columns: [c]}], test_split_size: 7}"));
  EXPECT_THAT(parts(mixture.training), ElementsAre("a/b x 0.1"));
  EXPECT_EQ(mixture.eval_fraction, 7);
}

TEST_F(DialectsTest, ADataSetsColumnsToolsAndTemplateAreHonoured) {
  const Options options = parse(R"(
base_model: m
chat_template: chatml
datasets:
- {path: a, columns: [messages, tools]}
- {path: b, type: chat_template, field_tools: functions}
- {path: c, type: sharegpt, conversation: chatml}
)");
  const std::vector<data::DataSource> sources = dataset_settings(parse(recipe_text(options))).training;
  EXPECT_THAT(sources.at(0).mapping.selected, ElementsAre("messages", "tools"));
  EXPECT_THAT(sources.at(1).mapping.columns, ElementsAre(Pair("tools", "functions")));
  expect("datasets: [{path: a, type: chatml.intel}, {path: b, type: llama3.ultra}]", "--chat_template zephyr",
         "chat_template=zephyr");
}

TEST_F(DialectsTest, LocalDataTakesThePlaceOfTheRecipesSources) {
  const std::string plain = folder_.write("plain.jsonl", R"({"prompt": "a", "completion": "b", "label": true})");
  const job::TrainSettings handbook = app::train_settings(parse(kHandbook, "--dataset_name " + plain));
  EXPECT_THAT(said_, HasSubstr("nothing is evaluated"));
  EXPECT_FALSE(handbook.evaluates());
  ASSERT_EQ(handbook.job.data.training.size(), 1);
  EXPECT_EQ(handbook.job.data.training[0].name, plain);

  const auto columns = [&](const std::string& file) {
    return dataset_settings(parse(kAxolotl, "--dataset_name " + file)).training.at(0).mapping.columns;
  };
  EXPECT_THAT(columns(plain), IsEmpty());
  EXPECT_EQ(columns(folder_.write("copy.jsonl", R"({"ask": "a", "completion": "b", "liked": true})")).size(), 2);

  for (const char* split : {"train_a.jsonl", "test_a.jsonl"}) folder_.write(split, "{}");
  const data::DatasetSettings copy = dataset_settings(parse(kHandbook, "--dataset_name " + folder_.path().string()));
  EXPECT_EQ(copy.training.at(0).split, "train_a");
  EXPECT_EQ(copy.held_out.at(0).split, "test_a");
}

TEST_F(DialectsTest, AFolderGivenAsAFlagReplacesAFile) {
  folder_.write("train.jsonl", "{}");
  const Options options = parse("{objective: dpo, dataset_name: a.jsonl}", "--dataset_name " + folder_.path().string());
  EXPECT_EQ(dataset_settings(options).training.at(0).name, folder_.path());
}

TEST_F(DialectsTest, TheTrainingRowsAreNeverHeldOutUnderAnotherName) {
  const std::string file = folder_.write("a.jsonl", "{}");
  for (const std::string& flags :
       {file + " --dataset_test_split test[:9]", std::string("*.jsonl --dataset_test_split dev"),
        std::string("[ab].jsonl --dataset_test_split dev"),
        folder_.path().string() + " --dataset_data_files a.jsonl --dataset_test_split dev"}) {
    EXPECT_THAT([&] { dataset_settings(parse("objective: dpo", "--dataset_name " + flags)); },
                RefusesWith("one split"));
  }
  const std::string slices = " --dataset_train_split train[9:] --dataset_test_split train[:9]";
  EXPECT_EQ(dataset_settings(parse("objective: dpo", "--dataset_name " + file + slices)).held_out.size(), 1);
}

TEST_F(DialectsTest, ListedFilesAreOneSplitAndEachPartTakesItsOwn) {
  const data::DatasetSettings data = dataset_settings(parse(R"(
objective: dpo
datasets: [{path: json, data_files: [a.jsonl, b.jsonl], split: "train[:100]"}]
eval_datasets: [{path: json, data_files: {train: a.jsonl, test: c.jsonl}}]
)"));
  ASSERT_EQ(data.training.size(), 1);
  EXPECT_THAT(data.training[0].data_files, ElementsAre("a.jsonl", "b.jsonl"));
  EXPECT_EQ(data.held_out.at(0).name, "c.jsonl");
}

}  // namespace
}  // namespace preftune::cli
