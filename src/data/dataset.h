// A file of preference pairs, tokenised and cut. Ranks each read a part, and then exchange their parts.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "data/row.h"
#include "data/row_encoder.h"

namespace preftune {

struct DatasetSettings {
  LengthLimits limits;
  bool skip_bad_rows = false;
  RowShape shape = RowShape::kPair;
  std::filesystem::path train_file;
  std::filesystem::path eval_file;

  bool has_held_out() const { return !eval_file.empty(); }
};

enum class Part : uint8_t { kTraining, kHeldOut };

struct Dataset {
  std::string origin;  // The file in which the rows' lines count.
  std::vector<Row> rows;
  int64_t cut_prompts = 0;           // Rows whose prompt was cut.
  int64_t cut_answers = 0;           // Rows of which an answer was cut.
  std::vector<std::string> skipped;  // What was wrong with each bad row, and where.

  int64_t tokens() const;
  // Changes whenever a row's tokens or the rows' order do.
  std::string fingerprint() const;

  std::string serialize() const;
  void append_serialized(const std::string& bytes);
};

// Each row's prompt with the answer of the row before it, cyclically, within chunks of so many rows. Row::mismatched
// comes to point into the result.
Dataset mismatch(Dataset& dataset, int64_t chunk, const LengthLimits& limits);

Dataset read_pairs(const std::filesystem::path& file, const RowEncoder& encoder, const DatasetSettings& settings,
                   int part = 0, int parts = 1);

}  // namespace preftune
