// The file to which `preftune eval` writes every sampled answer, as a JSON line with its row's columns.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "data/example.h"
#include "text/tokenizer.h"

namespace preftune::report {

class AnswersFile {
 public:
  // Throws InputError if the file exists, or cannot be made.
  explicit AnswersFile(std::filesystem::path path);

  // `greedy` has one answer for each of the rows, or is empty. The file appears whole, or not at all.
  void write(const text::Tokenizer& tokenizer, std::span<const data::Example> rows,
             std::span<const data::Example> greedy, bool has_rewards) const;

 private:
  void check_is_free() const;

  std::filesystem::path path_;
};

}  // namespace preftune::report
