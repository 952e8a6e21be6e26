// Turns a record into rows, and shows them as text.
#pragma once

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "data/encoder.h"
#include "data/row_shapes.h"

namespace preftune::data {

inline constexpr const char* kAsked = "<s>[user]Q</s>[assistant]|A</s>|B</s>";
inline constexpr const char* kAskedWithSystem = "<s>[system]S</s>[user]Q</s>[assistant]|A</s>|B</s>";

class Forms : public testing::Test {
 protected:
  ShapedRows shape(const std::string& json, RowShape wanted = RowShape::kPair) {
    settings_.shape = wanted;
    return shape_rows(nlohmann::ordered_json::parse(json), encoder_, settings_, mapping_);
  }

  // A line for each row: its prompt and its answers, with bars between them.
  std::string texts(const std::string& json, RowShape wanted = RowShape::kPair) {
    std::string all;
    for (const Example& row : shape(json, wanted).rows) {
      all += (all.empty() ? "" : "\n") + encoder_.tokenizer().decode(row.prompt, false);
      for (const Completion& answer : row.completions) all += "|" + encoder_.tokenizer().decode(answer.tokens, false);
    }
    return all;
  }

  RowEncoder encoder_ = make_encoder();
  DatasetSettings settings_{.limits = {1024, 512}};
  ColumnMapping mapping_;
};

}  // namespace preftune::data
