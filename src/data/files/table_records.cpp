#include "data/files/table_records.h"

#include <algorithm>
#include <set>

#include "base/ascii.h"
#include "base/error.h"
#include "base/words.h"
#include "data/files/column_names.h"
#include "data/files/json_text.h"
#include "data/files/message_cell.h"
#include "data/files/table_rows.h"
#include "text/unicode.h"

namespace preftune::data {
namespace {

// Where no line ends in a bare '\n', the line breaks inside cells were converted with the others.
bool has_only_returns(std::string_view text) {
  for (size_t at = text.find('\n'); at != std::string_view::npos; at = text.find('\n', at + 1)) {
    if (at == 0 || text[at - 1] != '\r') return false;
  }
  return text.find('\r') != std::string_view::npos;
}

// Excel for Mac ends rows so, and keeps '\n' inside cells.
bool first_line_ends_in_return(std::string_view text) {
  const std::string_view first = text.substr(0, text.find('\n'));
  return first.find_first_not_of('\r', first.find('\r')) != std::string_view::npos;
}

void restore_line_breaks(std::string& cell, char line_end) {
  size_t kept = 0;
  for (size_t at = 0; at < cell.size(); ++at) {
    if (cell[at] != '\r' || cell[at + 1] != '\n') cell[kept++] = cell[at] == line_end ? '\n' : cell[at];
  }
  cell.resize(kept);
}

class TableReader : public RecordReader {
 public:
  explicit TableReader(std::unique_ptr<TextInput> input)
      : input_(std::move(input)), converted_(has_only_returns(input_->window())) {
    if (first_line_ends_in_return(input_->window())) input_->set_line_end('\r');
    const TableStart table = find_table(input_->window(), input_->line_end());
    dialect_ = table.dialect;
    input_->drop(table.header_offset);
    if (const std::optional<TableRow> header = next_row()) follow(*header);
  }

  std::optional<FileRecord> next() override {
    std::optional<TableRow> row = next_row();
    for (; row && is_header(*row); row = next_row()) follow(*row);
    if (!row) return std::nullopt;
    try {
      return FileRecord{line_, to_json(*row)};
    } catch (const InputError& failure) {
      return FileRecord{line_, "", failure.what()};
    }
  }
  double progress() const override { return input_->progress(); }
  bool has_lines() const override { return true; }

 private:
  // Passes over blank rows.
  std::optional<TableRow> next_row() {
    for (bool is_file_end = false; !is_file_end || !input_->window().empty();) {
      if (std::optional<TableRow> row = split_row(input_->window(), dialect_, is_file_end)) {
        line_ = input_->line();
        if (row->cells.size() > kMostTableColumns) {
          input_->refuse(
              fmt::format("the row has more than {} cells. Look for missing line breaks", kMostTableColumns));
        }
        input_->drop(row->bytes);
        if (!row->is_blank()) return row;
        continue;
      }
      if (is_file_end)
        input_->refuse("a quote that opens in this row is never closed. Close it, or copy the file again");
      // The window doubles, so that a long row is not split over and over.
      const size_t wanted = std::min(2 * input_->window().size(), kLargestRecordBytes);
      is_file_end = !input_->extend();
      while (input_->window().size() < wanted && input_->extend()) continue;
    }
    return std::nullopt;
  }

  // Where files were joined, a later header may order or spell the columns otherwise. It has all the present names, or
  // nothing but those and the usual ones.
  bool is_header(TableRow& row) const {
    if (row.cells.front().starts_with(kByteOrderMark)) row.cells.front().erase(0, kByteOrderMark.size());
    size_t named = 0;
    size_t known = 0;
    size_t usual = 0;
    std::set<std::string> seen;
    for (const std::string& cell : row.cells) {
      if (trimmed(cell).empty()) continue;
      ++named;
      if (cell.size() > longest_name_) continue;
      const std::string name = lower_case(trimmed(cell));
      if (!seen.insert(name).second) return false;
      known += known_names_.count(name);
      usual += known_names_.contains(name) || is_usual_column(name) ? 1 : 0;
    }
    return named > 1 && known > 0 && ((known > 1 && known == known_names_.size()) || usual == named);
  }

  void follow(const TableRow& header) {
    names_.clear();
    known_names_.clear();
    std::set<std::string> seen;
    for (const std::string& cell : header.cells) {
      const std::string& name = names_.emplace_back(trimmed(cell));
      if (name.empty()) continue;
      if (!seen.insert(name).second) {
        throw InputError("{}, line {}: the header has two columns \"{}\". Rename one.", input_->path().string(), line_,
                         name);
      }
      known_names_.insert(lower_case(name));
      longest_name_ = std::max(longest_name_, cell.size());
    }
    while (names_.back().empty()) names_.pop_back();
  }

  std::string to_json(TableRow& row) const {
    if (row.stray_quote) throw InputError("text follows a closing quote (inside quotes, write a quote as \"\")");
    std::vector<std::string>& cells = row.cells;
    while (cells.size() > names_.size() && trimmed(cells.back()).empty()) cells.pop_back();
    if (cells.size() != names_.size()) {
      throw InputError("the row has {}, but the header has {} (a cell that holds {} needs quotes)",
                       counted(cells.size(), "cell"), names_.size(),
                       cells.size() > names_.size() ? "the separator" : "a line break");
    }
    std::string json = "{";
    json.reserve(row.bytes + row.bytes / 8);
    for (size_t i = 0; i < cells.size(); ++i) {
      if (names_[i].empty()) continue;  // Such as pandas' index.
      if (converted_) restore_line_breaks(cells[i], dialect_.line_end);
      append_json_name(json, names_[i]);
      try {
        const std::optional<std::string> messages = messages_in_cell(cells[i]);
        messages ? void(json += *messages) : append_json_string(json, cells[i]);
      } catch (const InputError& failure) {
        throw InputError("\"{}\": {}", names_[i], failure.what());
      }
    }
    json += '}';
    // Nothing in a file says which 8-bit encoding it has, and a wrong guess would go unnoticed.
    if (text::find_invalid_utf8(json) != std::string::npos) {
      throw InputError("the text is not UTF-8 (save the file as that, which Excel calls \"CSV UTF-8\")");
    }
    return json;
  }

  std::unique_ptr<TextInput> input_;
  bool converted_;
  TableDialect dialect_;
  std::vector<std::string> names_;     // Up to the last column that has one.
  std::set<std::string> known_names_;  // In lower case.
  size_t longest_name_ = 64;           // A longer cell is no name.
  int64_t line_ = 0;                   // Where the latest row starts.
};

}  // namespace

std::unique_ptr<RecordReader> read_table(std::unique_ptr<TextInput> input) {
  return std::make_unique<TableReader>(std::move(input));
}

}  // namespace preftune::data
