#include "text/json_input.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"

namespace preftune::text {

using Json = nlohmann::json;

std::string read_file_of_at_most(const std::filesystem::path& path, int64_t bytes) {
  std::error_code unknown;  // Then read_file says why.
  const auto size = static_cast<int64_t>(std::filesystem::file_size(path, unknown));
  if (!unknown && size > bytes) {
    throw InputError("{}: has {}, and the limit for such a file is {}. Check that it is the right file.", path.string(),
                     format_bytes(size), format_bytes(bytes));
  }
  return read_file(path);
}

// The parser's callback could do this, but makes it quadratic in the members of an object.
void check_json_depth(std::string_view text) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char byte = text[at];
    if (byte == '"') {
      in_string = !in_string;
    } else if (in_string) {
      at += byte == '\\' ? 1 : 0;
    } else if (byte == ']' || byte == '}') {
      --depth;
    } else if ((byte == '[' || byte == '{') && ++depth > kMaxModelJsonDepth) {
      throw InputError("nested more than {} deep", kMaxModelJsonDepth);
    }
  }
}

Json parse_model_json(std::string_view text) {
  check_json_depth(text);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    throw InputError("not valid JSON: {}", error.what());
  }
}

int64_t exact_integer(const Json& value) {
  if (!value.is_number_integer() || (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>()))) {
    throw InputError("expected an integer of 64 bits, not {}", value.is_number() ? value.dump() : value.type_name());
  }
  return value.get<int64_t>();
}

std::vector<int64_t> exact_integers(const Json& list) {
  if (!list.is_array()) throw InputError("expected a list of integers, not {}", list.type_name());
  std::vector<int64_t> integers;
  integers.reserve(list.size());
  for (const Json& value : list) integers.push_back(exact_integer(value));
  return integers;
}

}  // namespace preftune::text
