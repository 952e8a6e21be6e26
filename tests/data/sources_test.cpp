// Folders, splits, slices and mixtures: which records RecordFiles gives, and in what order.
#include "data/files/sources.h"

#include <fmt/ranges.h>

#include <set>

#include "base/random.h"
#include "data/files_fixture.h"

namespace preftune::data {
namespace {

TEST_F(Files, ShardsAreReadAsOneFileAndNamedInErrors) {
  write("data/train-00000-of-00002.jsonl", "{}\n{}\n\n");
  write("data/train-00001-of-00002.jsonl", "7\n");
  write_ids("data/train_prefs-00000-of-00001.jsonl", 0, 9);
  write_ids(".cache/train.jsonl", 0, 9);
  write_ids("test/part-0.jsonl", 5, 1);
  write("dataset_info.json", "{}");
  RecordFiles files({.training = {{folder_.path()}}}, Part::kTraining);
  for (const int64_t line : {1, 2, 4}) EXPECT_EQ(files.next()->line, line);
  EXPECT_THAT(files.place(4, files.spans()), testing::EndsWith("train-00001-of-00002.jsonl, line 1"));
  EXPECT_EQ(ids("test"), "5");
  EXPECT_THAT([&] { ids("dev"); }, RefusesWith("\"dev\"", "has test, train, train_prefs)", "dataset_train_split"));
  write_ids("other/train.jsonl", 3, 1);
  EXPECT_THAT([&] { ids("train"); }, RefusesWith("other/train.jsonl", "Name the folder of one"));
  EXPECT_EQ(ids("train", "other"), "3");
}

TEST_F(Files, ASplitHasAllItsFilesOrIsRefused) {
  write_ids("train.jsonl", 0, 1);
  write_ids("train_extra.jsonl", 1, 1);
  write_ids("constraints.jsonl", 9, 1);
  EXPECT_EQ(ids("train"), "0 1");
  write_ids("train-2.csv", 2, 1);
  EXPECT_THAT([&] { ids("train"); }, RefusesWith("train-2.csv", "different formats", "dataset_data_files"));
  write_ids("test-00000-of-00003.jsonl", 0, 1);
  write_ids("test-00002-of-00003.jsonl", 2, 1);
  EXPECT_THAT([&] { ids("test"); }, RefusesWith("2 of the 3 shards", "number 1"));
  write_ids("test-00001-of-00003.jsonl", 1, 1);
  EXPECT_EQ(ids("test"), "0 1 2");
}

TEST_F(Files, WithoutASplitOfThatNameAWordInThePathDecides) {
  write_ids("pairs.csv", 0, 2);
  EXPECT_EQ(ids("train"), "0 1");
  write_ids("dpo_train_1.csv", 2, 1);
  write_ids("dpo_train_2.csv", 3, 1);
  write_ids("dev.json", 4, 1);
  EXPECT_EQ(ids("train + validation"), "2 3 4");
  write_ids("sft_train_1.csv", 5, 1);
  EXPECT_THAT([&] { ids("train"); }, RefusesWith("no split \"train\""));
}

TEST_F(Files, OtherFormatsBesideJsonLinesAreNotHeldOutUnasked) {
  write_ids("test.json", 0, 1);
  EXPECT_TRUE(has_split({folder_.path(), "test"}));
  write_ids("train.jsonl", 1, 1);
  EXPECT_FALSE(has_split({folder_.path(), "test"}));
  EXPECT_EQ(ids("test"), "0");
}

TEST_F(Files, TheCardNamesSubsetsAndSplits) {
  write_ids("en/a-1.csv", 0, 1);
  write_ids("en/deep/a-2.csv", 1, 1);
  write_ids("en/b.csv", 2, 1);
  write_ids("de/train.csv", 3, 1);
  const std::string configs = R"(---
license: a: broken: line
configs:
- config_name: de
  data_dir: de
- config_name: out
  data_files: ../*
- config_name: en
  data_files:
  - split: train
    path: en/**/a-*
  - split: test_prefs
    path: [en/b.csv]
)";
  write("README.md", configs + "---\n");
  EXPECT_THAT([&] { ids("train"); }, RefusesWith("de, out, en", "dataset_config"));
  write("README.md", configs + "  default: true\n---\nconfigs: not these\n");
  EXPECT_EQ(ids("train+test_prefs"), "0 1 2");
  EXPECT_EQ(ids("train", "de"), "3");
  EXPECT_THAT([&] { ids("test"); }, RefusesWith("test_prefs, train"));
  EXPECT_THAT([&] { ids("train", "fr"); }, RefusesWith("no subset \"fr\""));
  EXPECT_THAT([&] { ids("train", "out"); }, RefusesWith("no file that matches ../*"));
}

TEST_F(Files, GlobsAndDataFilesNameFilesInOrder) {
  write_ids("b/2.jsonl", 2, 1);
  write_ids("b/1.csv", 1, 1);
  write_ids("b/c/3.jsonl", 3, 1);
  const std::string top = folder_.path();
  EXPECT_EQ(ids({.training = {{top + "/?/*"}}}), "1 2");
  EXPECT_EQ(ids({.training = {{top + "/**/*.jsonl"}}}), "2 3");
  EXPECT_EQ(ids({.training = {{.name = top, .data_files = {"b/c", "b/*.csv"}}}}), "3 1");
  EXPECT_EQ(ids({.training = {{.name = "json", .data_files = {top + "/b/2.jsonl"}}}}), "2");
  EXPECT_THAT([&] { read(top + "/*.csv"); }, RefusesWith("no file matches"));
  EXPECT_THAT([&] { read(top + "/b/9.csv"); }, RefusesWith("9.csv: No such file", "Check the path"));
  EXPECT_THAT([&] { read({.training = {{top + "/b/1.csv", "train+test"}}}); }, RefusesWith("is one split"));
}

TEST_F(Files, SlicesRoundAsInDatasets) {
  write_ids("train-0.jsonl", 0, 4);
  write_ids("train-1.jsonl", 4, 6);
  EXPECT_EQ(ids("train[:25%]"), "0 1");
  EXPECT_EQ(ids("train[25%:35%]"), "2 3");
  EXPECT_EQ(ids("train[-15%:]"), "8 9");
  EXPECT_EQ(ids("train[3:5]+train[-1:]+train[:-9]"), "3 4 9 0");
  EXPECT_EQ(ids("train[8:1_000]+train[5:2]"), "8 9");
  for (const char* split : {"train[1]", "train[:0.5%]", "train[:101%]", "train[:5", "train+", ""}) {
    EXPECT_THAT([&] { ids(split); }, RefusesWith("dataset_train_split", "not a split"));
  }
}

TEST_F(Files, SourcesFollowOneAnotherEachByItsFraction) {
  const DatasetSettings settings{
      .training = {{.name = write_ids("a.jsonl", 0, 10), .fraction = 0.29},
                   {.name = write_ids("b.csv", 10, 3), .split = "train[1:]", .fraction = 2.5}}};
  EXPECT_EQ(ids(settings), "0 1 11 12 11 12 11");
  RecordFiles files(settings, Part::kTraining);
  for (const int32_t source : {0, 0, 1, 1}) EXPECT_EQ(files.next()->source, source);
  const int64_t line = files.next()->line;
  EXPECT_THAT(files.place(line, files.spans()), testing::EndsWith("b.csv, line 3"));
}

TEST_F(Files, TheSelectionTellsAllThatDecidesButPaths) {
  const auto selection = [](const DatasetSettings& settings, Part part = Part::kTraining) {
    return RecordFiles(settings, part).selection();
  };
  const std::string file = write_ids("a.jsonl", 0, 3);
  EXPECT_EQ(selection({.training = {{file}}}), selection({.training = {{write_ids("b.jsonl", 0, 3)}}}));
  const std::set<std::string> all{selection({.training = {{file}}}),
                                  selection({.training = {{file}, {file}}}),
                                  selection({.training = {{file, "train[:1]"}}}),
                                  selection({.training = {{file, "train[:1%]"}}}),
                                  selection({.training = {{.name = file, .fraction = 0.5}}}),
                                  selection({.training = {{file}}, .eval_fraction = 1}),
                                  selection({.training = {{file}}, .eval_fraction = 1}, Part::kHeldOut),
                                  selection({.training = {{file}}, .eval_fraction = 1, .seed = 1})};
  EXPECT_EQ(all.size(), 8U);
}

TEST_F(Files, TheLinesThatDrawLeastAreHeldOutInAnyFormatAndNeverRepeated) {
  DatasetSettings settings{.training = {{write_ids("a.jsonl", 1, 100)}}, .eval_fraction = 0.07, .seed = 3};
  std::map<uint64_t, int> by_draw;
  for (int line = 1; line <= 100; ++line) by_draw[RandomStream(3).fork("held out").bits(line)] = line;
  std::set<int> held_out;
  std::set<int> training;
  for (const auto& [draw, line] : by_draw) (held_out.size() < 7 ? held_out : training).insert(line);
  EXPECT_EQ(ids(settings, Part::kHeldOut), fmt::format("{}", fmt::join(held_out, " ")));
  EXPECT_EQ(ids(settings), fmt::format("{}", fmt::join(training, " ")));

  settings.training = {{.name = write_ids("a.csv", 1, 100), .fraction = 2}};
  settings.eval_fraction = 7;
  EXPECT_EQ(ids(settings, Part::kHeldOut), fmt::format("{}", fmt::join(held_out, " ")));
  EXPECT_EQ(ids(settings), fmt::format("{0} {0}", fmt::join(training, " ")));
  settings.eval_fraction = 100;
  EXPECT_THAT([&] { read(settings); }, RefusesWith("eval_fraction", "none for training"));
}

}  // namespace
}  // namespace preftune::data
