#include "app/yaml_text.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "base/ascii.h"
#include "base/error.h"
#include "base/files.h"
#include "base/log.h"

namespace preftune {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLargestFile = size_t{1} << 20;
constexpr std::string_view kNoBreakSpace = "\u00A0";

// The file may be a pipe, whose size is not known beforehand.
std::string bounded_bytes(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream || fs::is_directory(file)) return read_file(file);
  std::string bytes(kLargestFile + 1, '\0');
  bytes.resize(stream.read(bytes.data(), std::ssize(bytes)).gcount());
  if (bytes.size() <= kLargestFile) return bytes;
  throw InputError("{}: is larger than {}, the limit for a recipe. If it holds rows, give it as --dataset_name.",
                   file.string(), format_bytes(kLargestFile));
}

// YAML begins with a byte-order mark or an ASCII character, so the first two bytes tell the encoding.
std::string as_utf8(const std::string& bytes, const fs::path& file) {
  if (bytes.size() < 2) return bytes;
  const bool big_endian = bytes.starts_with("\xFE\xFF") || bytes[0] == '\0';
  if (!big_endian && !bytes.starts_with("\xFF\xFE") && bytes[1] != '\0') return bytes;
  std::u16string units;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
    const auto byte = [&](bool second) { return static_cast<unsigned char>(bytes[second ? i + 1 : i]); };
    units += static_cast<char16_t>(byte(!big_endian) << 8 | byte(big_endian));
  }
  try {
    return fs::path(units).string();
  } catch (const fs::filesystem_error&) {
    throw InputError("{}: is neither UTF-8 nor UTF-16 text. Save it as UTF-8.", file.string());
  }
}

// A tab in the first column is never part of a value, as one after spaces may be.
std::string with_plain_spaces(std::string_view line) {
  if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  std::string mended;
  for (; line.starts_with('\t'); line.remove_prefix(1)) mended += "  ";
  for (; line.starts_with(' ') || line.starts_with(kNoBreakSpace); mended += ' ')
    line.remove_prefix(line.starts_with(' ') ? 1 : kNoBreakSpace.size());
  const size_t after_key = line.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-:");
  mended += line;
  if (after_key != std::string::npos && line.substr(after_key).starts_with(kNoBreakSpace))
    mended.replace(mended.size() - line.size() + after_key, kNoBreakSpace.size(), " ");
  return mended;
}

}  // namespace

std::string read_yaml_text(const fs::path& file) {
  std::string text = as_utf8(bounded_bytes(file), file);
  if (text.ends_with('\x1A')) text.pop_back();  // DOS's end of file.
  // yaml-cpp takes a 4 for the end of its input.
  if (text.find_first_of(std::string_view("\0\4", 2)) != std::string::npos)
    throw InputError("{}: is not a text file. A recipe is YAML, saved as UTF-8.", file.string());
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::istringstream lines(text);
  std::string mended;
  for (std::string line; std::getline(lines, line);) {
    while (line.ends_with('\r')) line.pop_back();
    const bool is_fence = line.starts_with("```");  // Of Markdown, copied along with the recipe.
    mended += (is_fence ? "" : with_plain_spaces(line)) + "\n";
  }
  return mended;
}

std::string_view without_typography(std::string_view value) {
  while (value.ends_with(kNoBreakSpace) || value.ends_with(' '))
    value.remove_suffix(value.ends_with(' ') ? 1 : kNoBreakSpace.size());
  constexpr size_t kWidth = 3;  // Of each of these, in bytes.
  const auto is_quote = [](std::string_view text) {
    return text == "“" || text == "”" || text == "„" || text == "‘" || text == "’";
  };
  if (value.size() < 2 * kWidth || !is_quote(value.substr(0, kWidth)) || !is_quote(value.substr(value.size() - kWidth)))
    return value;
  return value.substr(kWidth, value.size() - 2 * kWidth);
}

}  // namespace preftune
