// The training or the held-out lines of a data set: which they are, and how a rank reads its part of them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace preftune {

// The lines of a split's files are numbered as those of one file. The methods throw InputError.
class RowFiles {
 public:
  RowFiles(const DatasetSettings& settings, Part part);

  const std::string& origin() const { return origin_; }

  // "train.jsonl, line 7"
  std::string place(int64_t line) const;

  // The shape that most of the first lines have.
  std::optional<RowShape> usual_shape() const;

  // The parts, joined in order, give the same rows however many they are.
  Dataset read(const RowEncoder& encoder, int part = 0, int parts = 1) const;

  // What needs the joined parts: refuses a mixture of pairs and rankings, and orders the rows that pairs became.
  void finish(Dataset& dataset) const;

 private:
  void draw_held_out(std::vector<int64_t> lines, Part part);
  void read_line(Dataset& dataset, int64_t line, std::string_view text, const RowEncoder& encoder) const;

  DatasetSettings settings_;
  std::vector<std::filesystem::path> files_;
  std::vector<int64_t> lines_before_;  // For each file.
  std::vector<int64_t> left_out_;      // The lines of the other part, in order.
  std::string origin_;
};

}  // namespace preftune
