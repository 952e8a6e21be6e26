// A data set, tokenised and cut, and what was asked of it. Ranks each read a part, and then exchange their parts.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "data/row.h"
#include "data/row_encoder.h"

namespace preftune {

struct DatasetSettings {
  LengthLimits limits;
  bool skip_bad_rows = false;
  RowShape shape = RowShape::kPair;

  // Each is a file, or a folder of splits.
  std::filesystem::path train_file;
  std::filesystem::path eval_file;
  std::string train_split = "train";
  std::string test_split;    // Of `eval_file`, or else of `train_file`. Empty: none is used.
  double eval_fraction = 0;  // Of the training lines; from 1, their number.
  uint64_t seed = 0;

  int64_t max_replies = 5;
  std::string text_field;  // Empty: the usual columns.
  bool completion_only_loss = true;
  bool assistant_only_loss = false;

  // What each objective takes, for the message about a row of another shape.
  std::map<std::string, RowShape> objectives;

  bool has_held_out() const { return !eval_file.empty() || !test_split.empty() || eval_fraction > 0; }
};

enum class Part : uint8_t { kTraining, kHeldOut };

// What the user is told of a row.
enum class Remark : uint8_t {
  kPromptCut,
  kAnswerCut,
  kNoPrompt,
  kIdentical,         // Two answers have the same tokens,
  kIdenticalOnceCut,  // or come to have them.
  kTiedPair,
  kTiedReplies,    // All but the first of the tied replies are dropped.
  kSpareReplies,   // Those beyond max_replies are dropped.
  kSingleReply,    // The row is dropped.
  kNothingScored,  // The row is dropped.
};

struct LineRemark {
  int64_t line = 0;
  Remark remark = Remark::kPromptCut;
};

struct Dataset {
  std::string origin;  // The file in which the rows' lines count.
  std::vector<Row> rows;
  std::vector<LineRemark> remarks;
  std::vector<std::string> skipped;  // What was wrong with each bad row, and where.

  int64_t tokens() const;
  std::vector<int64_t> lines_with(Remark remark) const;
  // Changes with the rows' order, and with all in a row that bears on the loss.
  std::string fingerprint() const;

  std::string serialize() const;
  void append_serialized(const std::string& bytes);
};

// Each row's prompt with the answer of the row before it, cyclically, within chunks of so many rows. Row::mismatched
// comes to point into the result.
Dataset mismatch(Dataset& dataset, int64_t chunk, const LengthLimits& limits);

// Parts the two rows that a pair became, as TRL does: of every 1,000 lines, the rejected answers come last. So a row's
// mismatched answer is one to another prompt.
void part_pairs(std::vector<Row>& rows);

}  // namespace preftune
