#include "data/files/json_cursor.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/ascii.h"

namespace preftune::data {
namespace {

constexpr std::string_view kCutShort = "the file ends inside a JSON value. Close it, or copy the file again";

}  // namespace

JsonCursor::JsonCursor(const std::filesystem::path& path, int64_t offset) : input_(std::make_unique<TextInput>(path)) {
  input_->drop_to(offset);
}

std::optional<char> JsonCursor::peek() {
  do {
    input_->drop(input_->window().find_first_not_of(kBlanks));
    if (!input_->window().empty()) return input_->window().front();
  } while (input_->extend());
  return std::nullopt;
}

bool JsonCursor::accept(char byte) {
  if (peek() != byte) return false;
  input_->drop(1);
  return true;
}

void JsonCursor::refuse(std::string_view expected) {
  if (!peek()) input_->refuse(kCutShort);
  input_->refuse(fmt::format("this is not valid JSON ({} should come here). Fix it", expected));
}

bool JsonCursor::next_item(char closing, bool is_first) {
  const bool separated = is_first || accept(',');
  if (accept(closing)) return false;
  if (!separated) refuse(fmt::format("a comma or {}", closing));
  return true;
}

size_t JsonCursor::string_end(size_t opening) {
  for (size_t quote = opening;;) {
    const std::optional<size_t> found = input_->find('"', quote + 1);
    if (!found) input_->refuse(kCutShort);
    quote = *found;
    const size_t backslashes = quote - 1 - input_->window().find_last_not_of('\\', quote - 1);
    if (backslashes % 2 == 0) return quote + 1;
  }
}

// Unless it is to `keep` the value in the window, this drops what it has passed, and so takes a value of any size.
size_t JsonCursor::value_end(bool keep) {
  constexpr std::string_view kAfterValue = ",:]} \t\r\n";
  if (kAfterValue.find(peek().value_or(',')) != std::string_view::npos) refuse("a value");
  int64_t depth = 0;
  for (size_t at = 0;;) {
    if (!keep && at >= std::min(input_->window().size(), ByteStream::kBlockBytes)) input_->drop(std::exchange(at, 0));
    while (at == input_->window().size()) {
      if (!input_->extend()) input_->refuse(kCutShort);
    }
    const char byte = input_->window()[at];
    if (depth == 0 && kAfterValue.find(byte) != std::string_view::npos) return at;
    at = byte == '"' ? string_end(at) : at + 1;
    const bool closes = byte == ']' || byte == '}';
    depth += static_cast<int>(byte == '[' || byte == '{') - static_cast<int>(closes);
    if (depth == 0 && (closes || byte == '"')) return at;
  }
}

std::string JsonCursor::take_name() {
  if (peek() != '"') refuse("a name in double quotes");
  const std::string quoted = take_value();
  if (!accept(':')) refuse("a colon");
  return quoted.substr(1, quoted.size() - 2);
}

std::string JsonCursor::take_value() {
  const size_t end = value_end(true);
  std::string value(input_->window().substr(0, end));
  input_->drop(end);
  return value;
}

void JsonCursor::skip_value() { input_->drop(value_end(false)); }

}  // namespace preftune::data
