// The Arrow module: reads Parquet and Arrow files a batch at a time, and writes each row as JSON.
#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/utf8.h>
#include <parquet/arrow/reader.h>
#include <parquet/metadata.h>

#include <array>
#include <charconv>
#include <cmath>
#include <stdexcept>

#include "data/files/arrow_records.h"
#include "data/files/json_text.h"

namespace preftune::data {
namespace {

constexpr int64_t kRowsInBatch = 256;

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class Value>
Value checked(arrow::Result<Value> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

// Writes the values that Python's `datasets` would give, with null for what JSON cannot hold.
class RowWriter {
 public:
  std::string write(const arrow::RecordBatch& batch, int64_t row) {
    json_ = "{";
    for (int i = 0; i < batch.num_columns(); ++i) {
      append_json_name(json_, batch.column_name(i));
      value(*batch.columns()[i], row, 1);
    }
    json_ += '}';
    return std::move(json_);
  }

 private:
  void value(const arrow::Array& array, int64_t at, int depth) {
    using arrow::Type;
    if (depth > kDeepestNesting)
      throw std::runtime_error("a column is nested more than " + std::to_string(kDeepestNesting) + " deep");
    if (json_.size() > kLargestRecordBytes) {
      throw std::runtime_error("a row is larger than the limit of " + std::to_string(kLargestRecordBytes >> 20) +
                               " MiB");
    }
    if (array.IsNull(at)) return word("null");
    switch (array.type_id()) {
      case Type::BOOL:
        return word(as<arrow::BooleanArray>(array).Value(at) ? "true" : "false");
      case Type::FLOAT:
        return number(as<arrow::FloatArray>(array).Value(at));
      case Type::DOUBLE:
        return number(as<arrow::DoubleArray>(array).Value(at));
      case Type::STRING:
      case Type::LARGE_STRING:
      case Type::STRING_VIEW:
        return append_json_string(json_, bytes(array, at));
      case Type::BINARY:
      case Type::LARGE_BINARY:
      case Type::BINARY_VIEW:
      case Type::FIXED_SIZE_BINARY:  // Some writers leave text unmarked. An image is of no use here.
        return arrow::util::ValidateUTF8(bytes(array, at)) ? append_json_string(json_, bytes(array, at)) : word("null");
      case Type::LIST:
        return list(as<arrow::ListArray>(array), at, depth);
      case Type::LARGE_LIST:
        return list(as<arrow::LargeListArray>(array), at, depth);
      case Type::LIST_VIEW:
        return list(as<arrow::ListViewArray>(array), at, depth);
      case Type::LARGE_LIST_VIEW:
        return list(as<arrow::LargeListViewArray>(array), at, depth);
      case Type::FIXED_SIZE_LIST:
        return list(as<arrow::FixedSizeListArray>(array), at, depth);
      case Type::STRUCT:
        return object(as<arrow::StructArray>(array), at, depth);
      case Type::MAP:
        return map(as<arrow::MapArray>(array), at, depth);
      case Type::DICTIONARY: {
        const auto& coded = as<arrow::DictionaryArray>(array);
        return value(*coded.dictionary(), coded.GetValueIndex(at), depth);
      }
      case Type::EXTENSION: {
        const auto& extended = as<arrow::ExtensionArray>(array);
        if (extended.extension_type()->extension_name() == "arrow.json") return word(bytes(*extended.storage(), at));
        return value(*extended.storage(), at, depth);
      }
      default:
        return other(array, at);
    }
  }

  template <class Typed>
  static const Typed& as(const arrow::Array& array) {
    return static_cast<const Typed&>(array);
  }

  static std::string_view bytes(const arrow::Array& array, int64_t at) {
    if (arrow::is_binary_like(array.type_id())) return as<arrow::BinaryArray>(array).GetView(at);
    if (arrow::is_large_binary_like(array.type_id())) return as<arrow::LargeBinaryArray>(array).GetView(at);
    if (arrow::is_binary_view_like(array.type_id())) return as<arrow::BinaryViewArray>(array).GetView(at);
    return as<arrow::FixedSizeBinaryArray>(array).GetView(at);
  }

  void word(std::string_view text) { json_ += text; }

  void number(double real) {
    if (!std::isfinite(real)) return word("null");
    std::array<char, 32> room{};
    const std::string_view digits(room.data(), std::to_chars(room.data(), room.data() + room.size(), real).ptr);
    word(digits);
    if (digits.find_first_of(".e") == std::string_view::npos) word(".0");
  }

  // Integers and decimals are numbers, and such things as dates are strings.
  void other(const arrow::Array& array, int64_t at) {
    const std::string text = checked(array.GetScalar(at))->ToString();
    if (array.type_id() == arrow::Type::HALF_FLOAT) return number(std::stod(text));
    arrow::is_integer(array.type_id()) || arrow::is_decimal(array.type_id()) ? word(text)
                                                                             : append_json_string(json_, text);
  }

  void list(const auto& lists, int64_t at, int depth) {
    json_ += '[';
    for (int64_t i = 0; i < lists.value_length(at); ++i) {
      separate_json(json_);
      value(*lists.values(), lists.value_offset(at) + i, depth + 1);
    }
    json_ += ']';
  }

  void object(const arrow::StructArray& objects, int64_t at, int depth) {
    json_ += '{';
    for (int i = 0; i < objects.num_fields(); ++i) {
      append_json_name(json_, objects.type()->field(i)->name());
      value(*objects.field(i), at, depth + 1);
    }
    json_ += '}';
  }

  void map(const arrow::MapArray& maps, int64_t at, int depth) {
    json_ += '{';
    for (int64_t i = maps.value_offset(at); i < maps.value_offset(at + 1); ++i) {
      append_json_name(json_, checked(maps.keys()->GetScalar(i))->ToString());
      value(*maps.items(), i, depth + 1);
    }
    json_ += '}';
  }

  std::string json_;
};

class BatchReader : public RecordReader {
 public:
  BatchReader(const std::string& path, ArrowFormat format) : file_(checked(arrow::io::ReadableFile::Open(path))) {
    arrow::util::InitializeUTF8();
    arrow::ipc::IpcReadOptions options;
    options.use_threads = false;
    if (format == ArrowFormat::kParquet) {
      open_parquet();
    } else if (format == ArrowFormat::kStream) {
      batches_ = checked(arrow::ipc::RecordBatchStreamReader::Open(file_, options));
    } else {
      indexed_ = checked(arrow::ipc::RecordBatchFileReader::Open(file_, options));
      records_ = checked(indexed_->CountRows());
    }
  }

  std::optional<FileRecord> next() override {
    while (batch_ == nullptr || row_ == batch_->num_rows()) {
      batch_ = next_batch();
      row_ = 0;
      if (batch_ == nullptr) return std::nullopt;
      check(batch_->ValidateFull());  // Arrow trusts a file's offsets unless it is asked to check them.
    }
    return FileRecord{++number_, writer_.write(*batch_, row_++)};
  }

  double progress() const override {
    const int64_t done = records_ ? number_ : file_->Tell().ValueOr(0);
    return static_cast<double>(done) / static_cast<double>(std::max<int64_t>(records_.value_or(size_), 1));
  }
  std::optional<int64_t> records() const override { return records_; }
  bool lacks_end_marker() const override { return lacks_end_marker_; }

 private:
  // Reads page by page, since one group of rows may be the whole file.
  void open_parquet() {
    parquet::ReaderProperties pages;
    pages.enable_buffered_stream();
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches;
    batches.set_batch_size(kRowsInBatch);
    batches.set_pre_buffer(false);
    batches.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file_, pages));
    records_ = builder.raw_reader()->metadata()->num_rows();
    parquet_ = checked(builder.properties(batches)->Build());
    batches_ = checked(parquet_->GetRecordBatchReader());
  }

  std::shared_ptr<arrow::RecordBatch> next_batch() {
    if (parquet_ != nullptr) return checked(batches_->Next());
    if (indexed_ == nullptr) {
      lacks_end_marker_ = checked(file_->Tell()) == size_;
      return checked(batches_->Next());
    }
    return index_ < indexed_->num_record_batches() ? checked(indexed_->ReadRecordBatch(index_++)) : nullptr;
  }

  std::shared_ptr<arrow::io::ReadableFile> file_;
  int64_t size_ = checked(file_->GetSize());
  std::unique_ptr<parquet::arrow::FileReader> parquet_;
  std::shared_ptr<arrow::RecordBatchReader> batches_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed_;  // In place of `batches_`.
  int index_ = 0;
  std::optional<int64_t> records_;
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t row_ = 0;  // In the batch.
  int64_t number_ = 0;
  bool lacks_end_marker_ = false;
  RowWriter writer_;
};

}  // namespace
}  // namespace preftune::data

[[gnu::visibility("default")]] preftune::data::RecordReader* preftune_open_arrow(const char* path,
                                                                                 preftune::data::ArrowFormat format) {
  return new preftune::data::BatchReader(path, format);
}
