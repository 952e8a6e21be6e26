#include <gmock/gmock.h>

#include <set>

#include "base/error.h"
#include "base/files.h"
#include "data/encode_records.h"
#include "data/encoder.h"
#include "data/row_bytes.h"
#include "data/row_collector.h"

#include "support/examples.h"
#include "support/scratch_folder.h"

namespace preftune::data {
namespace {

using testing::ElementsAre;

class Store : public testing::Test {
 protected:
  std::unique_ptr<RowStore> stored(const std::vector<Example>& rows) {
    std::filesystem::remove(path_);
    StoreWriter writer(path_, "key");
    for (const Example& row : rows) writer.add(row);
    writer.finish();
    return RowStore::open(path_, "key");
  }

  ScratchFolder folder_;
  std::filesystem::path path_ = folder_.path() / "rows.tokens";
};

TEST_F(Store, AllThatBearsOnTheLossReachesOtherRanksTheFileAndTheFingerprint) {
  std::vector<Example> rows(7, example_of({1}, {{2, 3}}));
  rows[1].margin = 1;
  rows[2].ranked = true;
  rows[3].desirable = false;
  rows[4].completions[0].loss_mask = {true, false};
  rows[5].completions[0].loss_mask = {false, true};
  rows[6].columns = "{}";
  std::set<std::string> fingerprints;
  for (const Example& row : rows) {
    const std::unique_ptr<RowStore> store = stored({row});
    Dataset received;
    received.append_serialized(Dataset{.rows = {store->row(0)}}.serialize());
    EXPECT_EQ(stored(received.rows)->summary().fingerprint, store->summary().fingerprint);
    fingerprints.insert(store->summary().fingerprint);
  }
  EXPECT_EQ(fingerprints.size(), rows.size());
}

TEST_F(Store, NoChangedByteAndNoLostEndGivesOtherRows) {
  const std::vector<Example> rows{example_of({1}, {{2, 3}, {4}}, 1), example_of({5, 6}, {{7}, {8}}, 2)};
  stored(rows);
  const std::string whole = read_file(path_);
  EXPECT_EQ(RowStore::open(path_, "another key"), nullptr);
  for (size_t at = 0; at < whole.size(); ++at) {
    EXPECT_EQ(RowStore::open(folder_.write("cut", whole.substr(0, at)), "key"), nullptr) << at;
    std::string changed = whole;
    changed[at] ^= 0x41;
    const std::unique_ptr<RowStore> store = RowStore::open(folder_.write("changed", changed), "key");
    if (store == nullptr) continue;
    EXPECT_THROW((store->row(0), store->row(1)), Error) << at;
  }
}

TEST_F(Store, OfEachThousandPairsTheRejectedAnswersComeLast) {
  const DatasetSettings settings{.shape = RowShape::kUnpaired, .training = {{folder_.write("rows.jsonl", "{}")}}};
  const RecordFiles files(settings, Part::kTraining);
  StoreWriter writer(path_, "key");
  RowCollector collector(files, settings, writer);
  for (int64_t i = 0; i < 2004; ++i) {
    Example row = example_of({1}, {{2}}, i / 2 + 1);
    row.desirable = i % 2 == 0;
    collector.add({.rows = {row}});
  }
  collector.finish();
  const std::unique_ptr<RowStore> store = RowStore::open(path_, "key");
  std::vector<int64_t> seen;
  for (const int64_t i : {0, 999, 1000, 1999, 2000, 2001, 2002, 2003})
    seen.push_back(store->row(i).line * (store->row(i).desirable ? 1 : -1));
  EXPECT_THAT(seen, ElementsAre(1, 1000, -1, -1000, 1001, 1002, -1001, -1002));
}

TEST(EncodeRecords, AnyNumberOfThreadsGivesTheSameRowsAndCounts) {
  std::vector<Record> records;
  for (int64_t line = 1; line <= 100; ++line) {
    records.push_back({line, 0, fmt::format(R"({{"prompt": "why:", "chosen": " {}", "rejected": " bad"}})", line)});
  }
  records[40].json = "{}";
  records[70].problem = "it is cut short";
  const DatasetSettings settings{.limits = {32, 16}, .training = {{}}};
  const RowEncoder encoder = make_encoder();
  const Dataset alone = encode_records(records, encoder, settings, Part::kTraining, 1);
  ASSERT_EQ(alone.rows.size(), 98U);
  EXPECT_EQ(alone.rows[40].line, 42);
  EXPECT_THAT(alone.skipped, ElementsAre(testing::Field(&BadRow::line, 41), testing::Field(&BadRow::line, 71)));
  for (const int threads : {2, 50}) {
    const Dataset shared = encode_records(records, encoder, settings, Part::kTraining, threads);
    EXPECT_EQ(to_bytes(shared.rows, shared.skipped, shared.forms), to_bytes(alone.rows, alone.skipped, alone.forms));
  }
}

}  // namespace
}  // namespace preftune::data
