#include "data/files/json_records.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "base/ascii.h"
#include "base/error.h"
#include "data/files/column_names.h"
#include "data/files/json_cursor.h"
#include "data/files/json_text.h"

namespace preftune::data {
namespace {

namespace fs = std::filesystem;

class LinesReader : public RecordReader {
 public:
  explicit LinesReader(std::unique_ptr<TextInput> input) : input_(std::move(input)) {}

  std::optional<FileRecord> next() override {
    while (true) {
      const std::optional<size_t> end = input_->find(input_->line_end());
      if (input_->window().empty()) return std::nullopt;
      std::string_view line = input_->window().substr(0, end.value_or(std::string_view::npos));
      input_->drop(line.size() + 1);
      ++lines_;
      if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());  // Files were joined here.
      if (line.find_first_not_of(kBlanks) != std::string_view::npos) return FileRecord{lines_, std::string(line)};
    }
  }
  double progress() const override { return input_->progress(); }
  bool has_lines() const override { return true; }
  std::optional<int64_t> json_lines() const override { return lines_; }

 private:
  std::unique_ptr<TextInput> input_;
  int64_t lines_ = 0;
};

// The items of one array or object, from its opening bracket on.
class Items {
 public:
  explicit Items(JsonCursor& cursor) : cursor_(cursor), closing_(cursor.peek() == '[' ? ']' : '}') {
    cursor_.accept(closing_ == ']' ? '[' : '{');
  }

  // Leaves the cursor at the item's value.
  bool next() {
    if (ended_) return false;
    ended_ = !cursor_.next_item(closing_, count_++ == 0);
    if (!ended_ && closing_ == '}') name_ = cursor_.take_name();
    return !ended_;
  }
  const std::string& name() const { return name_; }  // Empty in an array.

 private:
  JsonCursor& cursor_;
  char closing_;
  int64_t count_ = 0;
  bool ended_ = false;
  std::string name_;
};

// Takes the value from the cursor. The names come from a JSON file, so they are escaped already.
void append_member(std::string& object, std::string_view name, JsonCursor& cursor) {
  separate_json(object);
  object.append("\"").append(name).append("\":").append(cursor.take_value());
  cursor.input().check_record_size(object.size());
}

// Records have lines of their own where the first does not share the line on which the list opens.
class ValuesReader : public RecordReader {
 public:
  // The cursor is at the list of records. In a `sequence`, other lists and records may follow. With `columns`, each
  // record is an array of their values.
  ValuesReader(JsonCursor cursor, bool sequence, std::vector<std::string> columns = {})
      : cursor_(std::move(cursor)), sequence_(sequence), columns_(std::move(columns)) {
    if (sequence_ && cursor_.peek() != '[') {
      has_lines_ = trimmed(input().window()).find(input().line_end()) != std::string_view::npos;
      return;
    }
    list_.emplace(cursor_);
    const int64_t opening = input().line();
    cursor_.peek();
    has_lines_ = input().line() > opening;
  }

  std::optional<FileRecord> next() override {
    while (!list_ || !list_->next()) {
      if (!sequence_) return std::nullopt;
      cursor_.accept(',');
      const std::optional<char> opening = cursor_.peek();
      if (!opening) return std::nullopt;
      if (opening == '{') break;
      if (opening != '[') input().refuse("this is not valid JSON (a row or the file's end should come here). Fix it");
      list_.emplace(cursor_);
    }
    cursor_.peek();
    number_ = std::max(number_ + 1, has_lines_ ? input().line() : 0);
    return columns_.empty() || cursor_.peek() != '[' ? FileRecord{number_, cursor_.take_value()} : named_values();
  }
  double progress() const override { return input().progress(); }
  bool has_lines() const override { return has_lines_; }

 private:
  const TextInput& input() const { return cursor_.input(); }

  FileRecord named_values() {
    std::string object = "{";
    size_t count = 0;
    for (Items values(cursor_); values.next(); ++count) {
      count < columns_.size() ? append_member(object, columns_[count], cursor_) : cursor_.skip_value();
    }
    if (count == columns_.size()) return {number_, object + '}'};
    return {number_, "", fmt::format("the row has {} values for {} columns", count, columns_.size())};
  }

  JsonCursor cursor_;
  bool sequence_;
  std::vector<std::string> columns_;
  std::optional<Items> list_;
  bool has_lines_ = false;
  int64_t number_ = 0;
};

// A member of the object with which a document starts, as far as its first item shows what it is.
struct Member {
  enum Kind : uint8_t { kScalar, kList, kMessages, kObjects, kObject, kIndexed /* {"0": ..., "1": ...} */ };

  std::string name;
  int64_t offset = 0;  // Of its value.
  Kind kind = kScalar;
};

// Reads all columns side by side, each with its own cursor.
class ColumnsReader : public RecordReader {
 public:
  ColumnsReader(const fs::path& path, const std::vector<Member>& members) {
    for (const Member& member : members) columns_.push_back(std::make_unique<Column>(path, member));
  }

  std::optional<FileRecord> next() override {
    std::string object = "{";
    ++number_;
    size_t ended = 0;
    bool same_index = true;
    for (const auto& column : columns_) {
      column->items.next() ? append_member(object, column->name, column->cursor) : void(++ended);
      same_index = same_index && column->items.name() == columns_.front()->items.name();
    }
    if (ended == columns_.size()) return std::nullopt;
    if (ended > 0 || !same_index) {
      throw InputError("{}, row {}: the columns do not have the same rows. Save the file as a list of rows.",
                       columns_.front()->cursor.input().path().string(), number_);
    }
    return FileRecord{number_, object + '}'};
  }
  double progress() const override {
    const Column& last = *columns_.back();
    return last.start < 1 ? (last.cursor.input().progress() - last.start) / (1 - last.start) : 1;
  }

 private:
  struct Column {
    Column(const fs::path& path, const Member& member) : name(member.name), cursor(path, member.offset) {}

    std::string name;
    JsonCursor cursor;
    Items items{cursor};
    double start = cursor.input().progress();
  };

  std::vector<std::unique_ptr<Column>> columns_;
  int64_t number_ = 0;
};

// Passes over a value.
Member::Kind kind_of_value(JsonCursor& cursor) {
  const std::optional<char> opening = cursor.peek();
  if (opening != '[' && opening != '{') {
    cursor.skip_value();
    return Member::kScalar;
  }
  Member::Kind kind = opening == '[' ? Member::kList : Member::kObject;
  Items items(cursor);
  if (!items.next()) return kind;
  if (is_digits(items.name())) kind = Member::kIndexed;
  if (opening == '[' && cursor.peek() == '{') {
    int message_fields = 0;
    for (Items fields(cursor); fields.next(); cursor.skip_value()) message_fields += is_message_field(fields.name());
    kind = message_fields >= 2 ? Member::kMessages : Member::kObjects;
  } else {
    cursor.skip_value();
  }
  while (items.next()) cursor.skip_value();
  return kind;
}

std::vector<std::string> names_at(const fs::path& path, int64_t offset) {
  JsonCursor cursor(path, offset);
  std::vector<std::string> names;
  for (Items items(cursor); items.next();) {
    const std::string name = cursor.take_value();
    names.push_back(name.starts_with('"') ? name.substr(1, name.size() - 2) : name);
  }
  return names;
}

// Null if the object, which is all of the file, is itself a row.
std::unique_ptr<RecordReader> read_rows_inside(const fs::path& path, const std::vector<Member>& members) {
  const auto all_are = [&](Member::Kind kind) {
    return std::ranges::count(members, kind, &Member::kind) == std::ssize(members);
  };
  const auto named = [&](std::string_view name, Member::Kind kind) {
    const auto found = std::ranges::find(members, name, &Member::name);
    return found != members.end() && found->kind == kind ? &*found : nullptr;
  };
  if (members.empty()) return nullptr;
  const Member* columns = named("columns", Member::kList);
  if (const Member* data = named("data", Member::kList); data != nullptr && columns != nullptr) {
    return std::make_unique<ValuesReader>(JsonCursor(path, data->offset), false, names_at(path, columns->offset));
  }
  if (all_are(Member::kIndexed) || all_are(Member::kList)) return std::make_unique<ColumnsReader>(path, members);

  std::vector<std::string> lists;
  for (const Member& member : members) {
    if (member.kind == Member::kObjects) {
      lists.push_back(member.name);
    } else if (is_usual_column(member.name)) {
      return nullptr;
    }
  }
  if (lists.empty()) return nullptr;
  if (lists.size() > 1) {
    throw InputError("{}: holds several lists of rows ({}). Save each in a file of its own.", path.string(),
                     fmt::join(lists, ", "));
  }
  return std::make_unique<ValuesReader>(JsonCursor(path, named(lists.front(), Member::kObjects)->offset), false);
}

}  // namespace

std::unique_ptr<RecordReader> read_json_lines(std::unique_ptr<TextInput> input) {
  return std::make_unique<LinesReader>(std::move(input));
}

// What the first object is shows only at its end, so it is passed over once before any record is read.
std::unique_ptr<RecordReader> read_json_document(std::unique_ptr<TextInput> input) {
  constexpr size_t kMostColumns = 256;  // Each takes a cursor's memory.
  const fs::path path = input->path();
  JsonCursor cursor(std::move(input));
  if (cursor.peek() != '{') return std::make_unique<ValuesReader>(std::move(cursor), true);

  const int64_t first_line = cursor.input().line();
  std::vector<Member> members;
  bool numbered_rows = true;
  for (Items items(cursor); items.next();) {
    cursor.peek();
    Member member{items.name(), cursor.input().offset(), kind_of_value(cursor)};
    numbered_rows = numbered_rows && is_digits(member.name) && member.kind == Member::kObject;
    if (members.size() <= kMostColumns) members.push_back(std::move(member));
  }
  const int64_t last_line = cursor.input().line();
  if (const std::optional<char> more = cursor.peek()) {
    const bool has_a_line = last_line == first_line && more != ',' && cursor.input().line() > last_line;
    if (has_a_line) return read_json_lines(std::make_unique<TextInput>(path));
  } else if (numbered_rows) {
    return std::make_unique<ValuesReader>(JsonCursor(path, 0), false);
  } else if (members.size() <= kMostColumns) {
    if (auto reader = read_rows_inside(path, members)) return reader;
    if (last_line == first_line) return read_json_lines(std::make_unique<TextInput>(path));
  }
  return std::make_unique<ValuesReader>(JsonCursor(path, 0), true);
}

}  // namespace preftune::data
