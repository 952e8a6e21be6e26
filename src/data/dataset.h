// Some rows in memory, with what was noticed while they were made. Ranks exchange them as bytes.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "data/example.h"
#include "data/remark.h"

namespace preftune::data {

struct LineRemark {
  int64_t line = 0;
  Remark remark = Remark::kPromptCut;
};

struct BadRow {
  int64_t line = 0;
  std::string problem;  // It does not name the place.
};

struct Dataset {
  std::vector<Example> rows;
  std::vector<Example> mismatched;  // What Example::mismatched points to, so a data set that has any is never copied.
  std::vector<LineRemark> remarks;
  std::vector<BadRow> skipped;
  std::map<std::string, int64_t> forms;  // How many records had each form.

  void append(Dataset more);

  std::string serialize() const;
  void append_serialized(std::string_view bytes);
};

}  // namespace preftune::data
