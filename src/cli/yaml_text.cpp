#include "cli/yaml_text.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "base/ascii.h"
#include "base/error.h"
#include "base/files.h"
#include "base/log.h"

namespace preftune::cli {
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
  std::string text = bounded_bytes(file);
  if (text.ends_with('\x1A')) text.pop_back();  // DOS's end of file.
  // yaml-cpp takes a 4 for the end of its input.
  if (text.find_first_of(std::string_view("\0\4", 2)) != std::string::npos)
    throw InputError("{}: is not UTF-8 text, but UTF-16 or binary. A recipe is YAML, saved as UTF-8.", file.string());
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  std::istringstream lines(text);
  std::string plain;
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    while (line.ends_with('\r')) line.pop_back();
    if (line.starts_with("```"))
      throw InputError("{}, line {}: a Markdown fence is not YAML. Remove the line.", file.string(), number);
    plain += with_plain_spaces(line) + "\n";
  }
  return plain;
}

}  // namespace preftune::cli
