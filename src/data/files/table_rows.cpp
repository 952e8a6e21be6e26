#include "data/files/table_rows.h"

#include <algorithm>
#include <tuple>

#include "base/ascii.h"
#include "data/files/column_names.h"

namespace preftune::data {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kRowsSeen = 50;
constexpr size_t kMostTitleRows = 20;

size_t plain_cell_end(std::string_view text, size_t at, const TableDialect& dialect) {
  while (at < text.size() && text[at] != dialect.separator && text[at] != dialect.line_end) ++at;
  return at;
}

// Returns the place after the closing quote.
size_t unquote(std::string_view text, size_t opening, std::string& cell) {
  for (size_t at = opening + 1;;) {
    const size_t quote = text.find('"', at);
    if (quote == kNone) return kNone;
    cell.append(text, at, quote - at);
    if (!text.substr(quote + 1).starts_with('"')) return quote + 1;
    cell += '"';
    at = quote + 2;
  }
}

// What a row would be worth as the header.
struct Candidate {
  size_t offset = 0;
  int64_t width = 0;
  int64_t named = 0;
  int64_t usual = 0;
  int64_t agreeing = 0;  // Rows of the same width.
  bool spaced = false;
};

std::vector<Candidate> candidates_in(std::string_view text, size_t offset, const TableDialect& dialect) {
  std::vector<Candidate> rows;
  while (offset < text.size() && rows.size() < kRowsSeen) {
    const std::optional<TableRow> row = split_row(text.substr(offset), dialect, true);
    if (!row) break;
    if (!row->is_blank()) {
      Candidate& candidate = rows.emplace_back(Candidate{offset, std::ssize(row->cells)});
      for (const std::string& cell : row->cells) {
        std::string_view name = trimmed(cell);
        if (name.size() > 1 && name.starts_with('"') && name.ends_with('"')) name = name.substr(1, name.size() - 2);
        candidate.named += name.empty() ? 0 : 1;
        candidate.usual += is_usual_column(name) ? 1 : 0;
      }
      const auto spaced = [](const std::string& cell) { return cell.starts_with(' '); };
      candidate.spaced = row->cells.size() > 1 && std::all_of(row->cells.begin() + 1, row->cells.end(), spaced);
    }
    offset += row->bytes;
  }
  for (Candidate& row : rows) row.agreeing = std::ranges::count(rows, row.width, &Candidate::width);
  rows.resize(std::min(rows.size(), kMostTitleRows + 1));
  return rows;
}

// The first row that names several of the usual columns, or one that names any. Else the first that is as wide as most,
// and mostly filled: a spreadsheet pads a title with empty cells. One usual name alone may be a value in a table of
// unusual columns.
Candidate header_among(const std::vector<Candidate>& rows) {
  // In joined files a later header may name more.
  const auto sure = std::ranges::find_if(rows, [](const auto& row) { return row.usual > 1; });
  if (sure != rows.end()) return *sure;
  const auto by_names =
      std::ranges::max_element(rows, {}, [](const auto& row) { return std::pair(row.usual, row.named); });
  const auto by_width = std::ranges::max_element(
      rows, {}, [](const auto& row) { return std::pair(row.agreeing, row.named * 2 > row.width); });
  const bool may_be_value = by_width < by_names && by_width->named > 1;
  return by_names->usual > (may_be_value ? 1 : 0) ? *by_names : *by_width;
}

}  // namespace

bool TableRow::is_blank() const {
  return std::ranges::all_of(cells, [](const std::string& cell) { return cell.find_first_not_of(kBlanks) == kNone; });
}

std::optional<TableRow> split_row(std::string_view text, const TableDialect& dialect, bool is_file_end) {
  TableRow row;
  for (size_t at = 0;; ++at) {
    if (at > 0 && dialect.space_after_separator && text.substr(at).starts_with(' ')) ++at;
    if (row.cells.size() > kMostTableColumns) row.cells.pop_back();
    std::string& cell = row.cells.emplace_back();
    const size_t start = at;
    bool quoted = text.substr(at).starts_with('"');
    if (quoted) {
      const size_t closed = unquote(text, at, cell);
      if (closed == kNone) return std::nullopt;
      at = plain_cell_end(text, closed, dialect);
      if (at == text.size() && !is_file_end) return std::nullopt;
      if (!trimmed(text.substr(closed, at - closed)).empty()) {
        // Many programs write tab-separated cells with no quoting at all.
        dialect.separator == '\t' ? quoted = false : row.stray_quote = true;
      }
    }
    if (!quoted) {
      at = plain_cell_end(text, start, dialect);
      cell = text.substr(start, at - start);
    }
    if (at < text.size() && text[at] == dialect.separator) continue;
    if (at == text.size() && !is_file_end) return std::nullopt;
    while (!quoted && cell.ends_with('\r')) cell.pop_back();
    row.bytes = std::min(at + 1, text.size());
    return row;
  }
}

TableStart find_table(std::string_view text, char line_end) {
  std::string_view separators = ",\t;|";
  size_t offset = 0;
  std::string_view rest = text;
  if (std::string_view line = take_until(rest, line_end); line.size() > 4) {  // Excel's own: sep=;
    if (line.starts_with('"')) line.remove_prefix(1);
    if (line.size() > 4 && lower_case(line.substr(0, 4)) == "sep=") {
      separators = line.substr(4, 1);
      offset = text.size() - rest.size();
    }
  }
  const auto worth = [](const Candidate& row) { return std::tuple(row.usual, row.named > 1, row.agreeing, row.named); };
  TableStart table{{separators.front(), line_end}, offset};
  Candidate best;
  for (const char separator : separators) {
    const std::vector<Candidate> rows = candidates_in(text, offset, {separator, line_end});
    if (rows.empty()) continue;
    if (const Candidate header = header_among(rows); worth(header) > worth(best)) {
      best = header;
      table = {{separator, line_end, header.spaced}, header.offset};
    }
  }
  return table;
}

}  // namespace preftune::data
