#include "datasets/tokenising.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/words.h"
#include "data/encode_records.h"
#include "data/row_bytes.h"
#include "data/row_collector.h"
#include "datasets/shared_store.h"
#include "parallel/cores.h"

namespace preftune::datasets {

namespace {

constexpr int64_t kBytesForEachThread = 2 << 20;
constexpr int64_t kMostBytesInRound = 32 << 20;
constexpr int64_t kLeastBytesOfRecord = 256;  // What a short one costs beyond its text.
constexpr int64_t kProgressSteps = 1000;

// The first rank's side.
class Source {
 public:
  Source(data::KeyedFiles& files, const data::DatasetSettings& settings, data::StoreWriter& writer)
      : files_(files), collector_(files.records(), settings, writer) {
    files.records().rewind();  // An attempt to fill the cache may have read some.
  }

  // Empty at the end, and after a failure to write.
  std::vector<data::Record> next_round(int64_t bytes) {
    std::vector<data::Record> records;
    while (bytes > 0 && failure_.empty() && !is_read_) {
      std::optional<data::Record> record = files_.records().next();
      is_read_ = !record;
      if (record) bytes -= kLeastBytesOfRecord + std::ssize(records.emplace_back(std::move(*record)).json);
    }
    records_ += std::ssize(records);
    return records;
  }

  void collect(data::Dataset rows) {
    failure_ = failure_to_write([&] { collector_.add(std::move(rows)); });
    if (!is_read_)
      progress_.update(std::llround(files_.records().progress() * kProgressSteps), counted(records_, "row"));
  }

  std::string finish() {
    files_.check_unchanged();
    return failure_.empty() ? failure_to_write([&] { collector_.finish(); }) : failure_;
  }

 private:
  data::KeyedFiles& files_;
  data::RowCollector collector_;
  Progress progress_{"tokenising", kProgressSteps};
  int64_t records_ = 0;
  bool is_read_ = false;
  std::string failure_;
};

}  // namespace

std::string tokenise(const parallel::World& world, const data::RowEncoder& encoder,
                     const data::DatasetSettings& settings, data::Part part, data::KeyedFiles* files,
                     data::StoreWriter* writer) {
  const parallel::Communicator& all = world.all();
  const int threads = parallel::threads_for_this_rank(world.node());
  const int64_t bytes = std::min(kBytesForEachThread * threads * all.size(), kMostBytesInRound);
  std::optional<Source> source;
  world.on_first_rank([&] { source.emplace(*files, settings, *writer); });
  while (true) {
    std::vector<data::Record> records;
    world.on_first_rank([&] { records = source->next_round(bytes); });
    if (all.size() > 1) data::from_bytes(all.broadcast_text(data::to_bytes(records)), records);
    if (records.empty()) break;

    const Range mine = split(std::ssize(records), all.size(), all.rank());
    data::Dataset rows;
    world.run_and_agree([&] {
      rows =
          data::encode_records(std::span(records).subspan(mine.begin, mine.size()), encoder, settings, part, threads);
    });
    const std::vector<std::string> others = all.all_gather_text(world.is_first() ? "" : rows.serialize());
    world.on_first_rank([&] {
      for (const std::string& more : others) rows.append_serialized(more);
      source->collect(std::move(rows));
    });
  }
  std::string failure;
  world.on_first_rank([&] { failure = source->finish(); });
  return failure;
}

}  // namespace preftune::datasets
