// CSV and TSV. A cell is a string as it is written, unless it holds a list of messages.
#pragma once

#include <memory>

#include "data/files/record_reader.h"
#include "data/files/text_input.h"

namespace preftune::data {

// Throws InputError if the header is unusable.
std::unique_ptr<RecordReader> read_table(std::unique_ptr<TextInput> input);

}  // namespace preftune::data
