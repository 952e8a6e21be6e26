// Walks over a JSON document of any size. It finds where values begin and end, and leaves checking them to a parser.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "data/files/text_input.h"

namespace preftune::data {

// The methods throw InputError.
class JsonCursor {
 public:
  explicit JsonCursor(std::unique_ptr<TextInput> input) : input_(std::move(input)) {}
  // Stands at `offset` in the file's text.
  JsonCursor(const std::filesystem::path& path, int64_t offset);

  const TextInput& input() const { return *input_; }

  // Passes over blanks, and returns the byte that follows them, unless the file ends.
  std::optional<char> peek();
  bool accept(char byte);

  // Goes to the next item of the array or object whose opening bracket was accepted. False after the closing one.
  bool next_item(char closing, bool is_first);

  std::string take_name();  // With its colon. Escapes stay as they are written.
  std::string take_value();
  void skip_value();

 private:
  size_t string_end(size_t opening);
  size_t value_end(bool keep);
  [[noreturn]] void refuse(std::string_view expected);

  std::unique_ptr<TextInput> input_;
};

}  // namespace preftune::data
