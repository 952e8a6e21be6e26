#include "data/store/store_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <random>

#include "base/files.h"
#include "base/random.h"
#include "data/store/layout.h"

namespace preftune::data {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBytesInWrite = 4 << 20;
constexpr size_t kLinesKeptOfRemark = 5;

// Two jobs may make the same store at once.
fs::path unique_beside(const fs::path& path) {
  std::random_device entropy;
  io::make_folder(path.parent_path());
  return fmt::format("{}.{:08x}{:08x}.partial", path.string(), entropy(), entropy());
}

RandomStream absorb(RandomStream hash, const Example& row) {
  const auto list = [&](const auto& values) {
    hash = hash.fork(values.size());
    for (const int32_t value : values) hash = hash.fork(value);
  };
  list(row.prompt);
  for (const Completion& answer : row.completions) list(answer.tokens);
  // A field counts only where it is set, because checkpoints hold the fingerprint of a pair's tokens alone.
  if (row.margin != 0) hash = hash.fork("margin").fork(std::bit_cast<uint32_t>(row.margin));
  if (row.ranked) hash = hash.fork("ranked");
  if (!row.desirable) hash = hash.fork("undesirable");
  for (const Completion& answer : row.completions) {
    if (!answer.loss_mask.empty()) list(answer.loss_mask);
  }
  if (!row.columns.empty()) hash = hash.fork(row.columns);
  return hash;
}

}  // namespace

StoreWriter::StoreWriter(fs::path path, std::string key)
    : path_(std::move(path)), key_(std::move(key)), file_(unique_beside(path_), io::File::Mode::kWrite) {}

StoreWriter::~StoreWriter() {
  std::error_code absent;
  fs::remove(file_.path(), absent);
}

void StoreWriter::add(const Example& row) {
  unwritten_ += sealed(to_bytes(row));
  offsets_.push_back(written_ + std::ssize(unwritten_));
  if (unwritten_.size() >= kBytesInWrite) flush();

  ++summary_.rows;
  summary_.lengths.add(row);
  summary_.tokens += row.tokens();
  summary_.desirable += row.desirable ? 1 : 0;
  summary_.most_answers = std::max(summary_.most_answers, std::ssize(row.completions));
  summary_.longest_row = std::max(summary_.longest_row, row.tokens());
  summary_.largest_token = std::max(summary_.largest_token, std::ranges::max(row.prompt));
  for (const Completion& answer : row.completions) {
    summary_.longest_text = std::max(summary_.longest_text, std::ssize(row.prompt) + std::ssize(answer));
    summary_.largest_token = std::max(summary_.largest_token, std::ranges::max(answer.tokens));
  }
}

void StoreWriter::take_notes(const Dataset& dataset) {
  for (const LineRemark& made : dataset.remarks) {
    RemarkedLines& lines = summary_.remarks[made.remark];
    ++lines.count;
    const bool is_new = lines.first.empty() || lines.first.back() != made.line;
    if (is_new && lines.first.size() < kLinesKeptOfRemark) lines.first.push_back(made.line);
  }
  summary_.skipped.insert(summary_.skipped.end(), dataset.skipped.begin(), dataset.skipped.end());
  for (const auto& [form, count] : dataset.forms) summary_.forms[form] += count;
}

void StoreWriter::flush() {
  file_.write(written_, unwritten_.data(), std::ssize(unwritten_));
  written_ += std::ssize(unwritten_);
  unwritten_.clear();
}

// It begins with the number of rows, so it takes a second pass.
std::string StoreWriter::fingerprint() const {
  const io::File file(file_.path(), io::File::Mode::kRead);
  RandomStream hash(summary_.rows);
  std::string bytes;
  Example row;
  for (int64_t i = 0; i < summary_.rows; ++i) {
    bytes.resize(offsets_[i + 1] - offsets_[i]);
    file.read(offsets_[i], bytes.data(), std::ssize(bytes));
    from_bytes(bytes, row);
    hash = absorb(hash, row);
  }
  return fmt::format("{:016x}", hash.bits(0));
}

void StoreWriter::finish(std::vector<FileSpan> spans) {
  flush();
  summary_.spans = std::move(spans);
  summary_.fingerprint = fingerprint();
  for (const int64_t offset : offsets_) unwritten_ += to_bytes(offset);
  const Footer footer{written_, written_ + std::ssize(unwritten_)};
  unwritten_ += sealed(to_bytes(key_, summary_)) + to_bytes(footer);
  flush();
  file_.sync();
  // Over a network, a job that has the same store open would lose it if it were replaced.
  // A link never replaces, whatever this host has cached of the folder.
  std::error_code taken;
  fs::create_hard_link(file_.path(), path_, taken);
  if (taken && RowStore::open(path_, key_) == nullptr) publish(file_.path(), path_);
}

}  // namespace preftune::data
