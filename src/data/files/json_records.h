// Finds the bytes of each record in JSON Lines and in JSON documents, without parsing them.
#pragma once

#include <memory>

#include "data/files/record_reader.h"
#include "data/files/text_input.h"

namespace preftune::data {

// Each line that is not blank is a record, so a broken line spoils no other.
std::unique_ptr<RecordReader> read_json_lines(std::unique_ptr<TextInput> input);

// Arrays of records, objects one after another, or one object that holds the records: in an array, or as pandas'
// orientations "columns", "index", "split" and "table" do, or in a list for each column. Throws InputError.
std::unique_ptr<RecordReader> read_json_document(std::unique_ptr<TextInput> input);

}  // namespace preftune::data
