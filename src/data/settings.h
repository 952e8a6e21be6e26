// What is asked of a job's data: where it lies, and what to make of it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "data/column_mapping.h"
#include "data/example.h"

namespace preftune::data {

struct DataSource {
  std::string name;                               // A file, a glob, a folder, or a name on the hub.
  std::string split = "train";                    // Perhaps with slices: "train[:10%]", "train[:100]+test".
  std::string split_key = "dataset_train_split";  // The option that names it, for messages.
  std::string config;                             // One of a data set's subsets. Empty: its default.
  std::string revision;                           // Of a data set on the hub. Empty: main.
  std::vector<std::string> data_files;            // Files or globs inside `name`, in place of its splits.
  double fraction = 1;                            // Of the split's rows, from the first. Above 1, they repeat.
  ColumnMapping mapping;
};

// Which tokens a prompt keeps when its row is too long.
enum class Truncation : uint8_t { kKeepEnd, kKeepStart, kKeepPrompt };

// As a length, more than any row has.
inline constexpr int64_t kNoLimit = int64_t{1} << 31;
// What is allowed for where nothing bounds the prompts of PPO and GRPO.
inline constexpr int64_t kUsualPromptLength = 512;

struct LengthLimits {
  int64_t row = 0;     // The prompt and any one answer.
  int64_t prompt = 0;  // What a prompt may keep however long the answers are. Less than `row`.
  Truncation truncation = Truncation::kKeepEnd;
  int64_t answer = 0;  // If positive, the most that an answer keeps.
};

enum class Part : uint8_t { kTraining, kHeldOut };

struct DatasetSettings {
  LengthLimits limits;
  int64_t positions = kNoLimit;  // The longest text that the model was made for.
  bool skip_bad_rows = false;
  RowShape shape = RowShape::kPair;

  std::vector<DataSource> training;  // Their rows follow one another.
  std::vector<DataSource> held_out;
  double eval_fraction = 0;  // Of the training records, in place of `held_out`; from 1, their number.
  uint64_t seed = 0;

  int64_t max_replies = 5;
  std::string text_field;  // Empty: the usual columns.
  bool completion_only_loss = true;
  bool assistant_only_loss = false;

  // What each objective takes, for the message about a row of another shape.
  std::map<std::string, RowShape> objectives;

  std::string cache_folder;  // Where tokens are kept for later runs. Empty: nowhere.

  bool has_held_out() const { return !held_out.empty() || eval_fraction > 0; }
  const std::vector<DataSource>& sources(Part part) const {
    return part == Part::kHeldOut && eval_fraction == 0 ? held_out : training;
  }
};

}  // namespace preftune::data
