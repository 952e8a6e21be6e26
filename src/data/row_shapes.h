// Makes of a record, whatever file it came from, the rows of the shape that an objective takes.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "data/remark.h"
#include "data/row_encoder.h"

namespace preftune::data {

struct ShapedRows {
  std::vector<Example> rows;  // Cut to fit. None if the record is dropped, and several for a tree or a parted pair.
  std::multiset<Remark> remarks;
  std::string form;  // What the record was taken for.
};

// Throws InputError, which does not name the place.
ShapedRows shape_rows(nlohmann::ordered_json record, const RowEncoder& encoder, const DatasetSettings& settings,
                      const ColumnMapping& mapping = {});

// The shape that makes most use of the record, if it has any. Throws InputError as shape_rows() does.
std::optional<RowShape> shape_of_record(nlohmann::ordered_json record, const ColumnMapping& mapping,
                                        std::string_view text_field);

// The columns that a record needs, in words.
std::string_view columns_for(RowShape shape);

}  // namespace preftune::data
