// Splits delimited text into cells by RFC 4180, and finds a table's separator and header.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace preftune::data {

constexpr size_t kMostTableColumns = 16'384;  // As in Excel.

struct TableDialect {
  char separator = ',';
  char line_end = '\n';
  bool space_after_separator = false;
};

struct TableRow {
  std::vector<std::string> cells;  // At most one past the limit.
  size_t bytes = 0;                // With its line end.
  bool stray_quote = false;        // Text follows a cell's closing quote.

  bool is_blank() const;
};

// The row with which `text` starts. Nothing if it does not end within `text`; at the file's end only an open quote
// keeps it from that.
std::optional<TableRow> split_row(std::string_view text, const TableDialect& dialect, bool is_file_end);

struct TableStart {
  TableDialect dialect;
  size_t header_offset = 0;
};

// From the first block of a file.
TableStart find_table(std::string_view text, char line_end);

}  // namespace preftune::data
