// Finds the form in which a record is written, and gives what it holds in TRL's columns.
#pragma once

#include "data/column_mapping.h"
#include "data/forms/form.h"
#include "data/row_encoder.h"

namespace preftune::data {

// What the encoder's template can take.
FormTarget target_for(const RowEncoder& encoder);

// The mapping's columns are in the record already. Throws InputError, which does not name the place.
Adapted adapt(nlohmann::ordered_json record, const ColumnMapping& mapping, FormTarget target);

}  // namespace preftune::data
