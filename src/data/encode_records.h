// From records to rows, on several threads.
#pragma once

#include <span>

#include "data/dataset.h"
#include "data/files/record_files.h"
#include "data/row_encoder.h"

namespace preftune::data {

// The rows keep the records' order. A bad record is listed among the skipped, whatever the settings say of those.
Dataset encode_records(std::span<const Record> records, const RowEncoder& encoder, const DatasetSettings& settings,
                       Part part, int threads);

}  // namespace preftune::data
