#include "data/files/file_formats.h"

#include <array>

#include "base/ascii.h"
#include "base/error.h"
#include "data/files/arrow_records.h"
#include "data/files/json_records.h"
#include "data/files/table_records.h"

namespace preftune::data {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

void refuse_other_formats(const TextInput& input) {
  constexpr auto kSignatures = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull` in its folder"},
      {"PK\x03\x04", "a zip archive or an Excel workbook. Unpack it, or save it as \"CSV UTF-8\""},
      {"\xD0\xCF\x11\xE0", "an Excel workbook. Save it as \"CSV UTF-8\""},
      {"BZh91AY&SY", "compressed with bzip2. Decompress it, or use gzip or zstd"},
      {"\xFD\x37zXZ", "compressed with xz. Decompress it, or use gzip or zstd"},
      {"\x1F\x8B", "compressed twice. Decompress it once"},
      {"\x28\xB5\x2F\xFD", "compressed twice. Decompress it once"},
      {"<!DOCTYPE", "a web page. Download the raw file"},
      {"<!doctype", "a web page. Download the raw file"},
  });
  for (const auto& [signature, advice] : kSignatures) {
    if (input.window().starts_with(signature)) throw InputError("{}: the file is {}.", input.path().string(), advice);
  }
  if (input.window().substr(0, 2).find('\0') != std::string_view::npos) {
    throw InputError("{}: the file is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.",
                     input.path().string());
  }
}

std::optional<ArrowFormat> arrow_format_of(std::string_view start) {
  if (start.starts_with("PAR1\x15") || start.starts_with("PAR1\x19")) return ArrowFormat::kParquet;
  if (start.starts_with("ARROW1\0\0"sv)) return ArrowFormat::kFile;
  if (start.starts_with("\xFF\xFF\xFF\xFF")) return ArrowFormat::kStream;
  return std::nullopt;
}

bool has_object_line(std::string_view text, char line_end) {
  while (!text.empty()) {
    const std::string_view line = take_until(text, line_end);
    if (line.starts_with("{\"") && trimmed(line).ends_with('}')) return true;
  }
  return false;
}

// A first line that is broken must not keep the lines after it from being read as JSON Lines.
std::unique_ptr<RecordReader> read_text(std::unique_ptr<TextInput> input, FileFormat named) {
  std::string_view rest = trimmed(input->window());
  const std::string_view first = trimmed(take_until(rest, input->line_end()));
  const bool lines_follow = has_object_line(rest, input->line_end());
  const bool may_be_table = !lines_follow && !rest.empty();  // It needs a header and a row.
  bool is_document = first.starts_with('[') && (named != FileFormat::kTable || first.starts_with("[{") || first == "[");
  if (first.starts_with('{')) {
    const bool is_indented = first == "{" && trimmed(rest).starts_with('"');
    is_document = is_indented || (named != FileFormat::kJsonLines && (!lines_follow || first.ends_with('[')));
  } else if (!is_document && (named == FileFormat::kTable || (named == FileFormat::kUnknown && may_be_table))) {
    return read_table(std::move(input));
  }
  return is_document ? read_json_document(std::move(input)) : read_json_lines(std::move(input));
}

}  // namespace

fs::path without_compression_ending(const fs::path& path) {
  const std::string ending = lower_case(path.extension().string());
  const bool compressed = ending == ".gz" || ending == ".gzip" || ending == ".zst" || ending == ".zstd";
  return compressed ? fs::path(path).replace_extension() : path;
}

FileFormat format_by_name(const fs::path& path) {
  const std::string ending = lower_case(without_compression_ending(path).extension().string());
  if (ending == ".jsonl" || ending == ".ndjson") return FileFormat::kJsonLines;
  if (ending == ".parquet" || ending == ".pq") return FileFormat::kParquet;
  if (ending == ".arrow" || ending == ".feather") return FileFormat::kArrow;
  if (ending == ".json") return FileFormat::kJson;
  return ending == ".csv" || ending == ".tsv" ? FileFormat::kTable : FileFormat::kUnknown;
}

std::unique_ptr<RecordReader> open_records(const fs::path& path) {
  auto input = std::make_unique<TextInput>(path);
  if (const std::optional<ArrowFormat> format = arrow_format_of(input->window())) {
    if (!input->is_compressed()) return read_with_arrow(path, *format);
    throw InputError("{}: Parquet and Arrow cannot be read through gzip or zstd. Decompress the file.", path.string());
  }
  refuse_other_formats(*input);
  const FileFormat named = format_by_name(path);
  if ((named == FileFormat::kParquet || named == FileFormat::kArrow) && !input->window().starts_with('{')) {
    throw InputError("{}: does not start as a Parquet or Arrow file does. Copy it again, or rename it.", path.string());
  }
  return read_text(std::move(input), named);
}

}  // namespace preftune::data
