// The training or the held-out rows of a job: their tokens on disk, and their reference scores in memory.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/store/row_store.h"

namespace preftune::data {

struct StoredRows {
  std::string origin;  // What the rows' lines count in.
  std::string key;     // In the cache.
  std::unique_ptr<RowStore> store;
  std::vector<std::string> skipped;  // What was wrong with each bad row, and where. On the first rank only.
  // From a row's line to its place in the user's files: "train.jsonl, line 7". On the first rank only.
  std::function<std::string(int64_t)> place;
  // [rows, most answers], with NaN where a row has no scores. Empty if no row has.
  std::vector<float> reference;
  std::unique_ptr<StoredRows> mismatched;  // One for each row, or null.

  const StoreSummary& summary() const { return store->summary(); }
  int64_t size() const { return store->size(); }

  // These rows, each with its scores and its mismatched row.
  Dataset take(std::span<const int64_t> indices) const;
  Dataset take_all() const;

  bool is_scored(int64_t index) const;
  void keep_scores(int64_t index, const Example& row);
};

}  // namespace preftune::data
