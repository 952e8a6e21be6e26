#include "data/dataset.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <iterator>

#include "base/random.h"

namespace preftune {
namespace {

class Writer {
 public:
  template <class Plain>
  void value(const Plain& plain) {
    bytes.append(reinterpret_cast<const char*>(&plain), sizeof plain);
  }
  void length(const auto& list) { value(list.size()); }
  void values(const auto& list) {
    length(list);
    bytes.append(reinterpret_cast<const char*>(list.data()), list.size() * sizeof list[0]);
  }
  void bits(const std::vector<bool>& list) { values(std::string(list.begin(), list.end())); }

  std::string bytes;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  template <class Plain>
  void value(Plain& plain) {
    take(&plain, sizeof plain);
  }
  void length(auto& list) {
    size_t size = 0;
    value(size);
    list.resize(size);
  }
  void values(auto& list) {
    length(list);
    take(list.data(), list.size() * sizeof list[0]);
  }
  void bits(std::vector<bool>& list) {
    std::string flags;
    values(flags);
    list.assign(flags.begin(), flags.end());
  }

 private:
  void take(void* into, size_t count) { bytes_.remove_prefix(bytes_.copy(static_cast<char*>(into), count)); }

  std::string_view bytes_;
};

// One list of fields serves both directions.
void transfer(auto& archive, auto& dataset) {
  archive.values(dataset.remarks);
  archive.length(dataset.skipped);
  for (auto& message : dataset.skipped) archive.values(message);
  archive.length(dataset.rows);
  for (auto& row : dataset.rows) {
    archive.values(row.prompt);
    archive.length(row.answers);
    for (auto& answer : row.answers) archive.values(answer);
    archive.value(row.line);
    archive.value(row.margin);
    archive.value(row.ranked);
    archive.value(row.desirable);
    archive.bits(row.carries_loss);
    archive.values(row.columns);
  }
}

}  // namespace

int64_t Dataset::tokens() const {
  int64_t count = 0;
  for (const Row& row : rows) count += row.tokens();
  return count;
}

std::vector<int64_t> Dataset::lines_with(Remark remark) const {
  std::vector<int64_t> lines;
  for (const LineRemark& made : remarks) {
    if (made.remark == remark) lines.push_back(made.line);
  }
  return lines;
}

std::string Dataset::fingerprint() const {
  RandomStream hash(rows.size());
  const auto absorb = [&](const auto& values) {
    hash = hash.fork(values.size());
    for (const int32_t value : values) hash = hash.fork(value);
  };
  for (const Row& row : rows) {
    absorb(row.prompt);
    for (const Tokens& answer : row.answers) absorb(answer);
    // A field counts only where it is set, because checkpoints hold the fingerprint of a pair's tokens alone.
    if (row.margin != 0) hash = hash.fork("margin").fork(std::bit_cast<uint32_t>(row.margin));
    if (row.ranked) hash = hash.fork("ranked");
    if (!row.desirable) hash = hash.fork("undesirable");
    if (!row.carries_loss.empty()) absorb(row.carries_loss);
    if (!row.columns.empty()) hash = hash.fork(row.columns);
  }
  return fmt::format("{:016x}", hash.bits(0));
}

std::string Dataset::serialize() const {
  Writer writer;
  transfer(writer, *this);
  return std::move(writer.bytes);
}

void Dataset::append_serialized(const std::string& bytes) {
  Dataset part;
  Reader reader(bytes);
  transfer(reader, part);
  std::ranges::move(part.rows, std::back_inserter(rows));
  std::ranges::move(part.remarks, std::back_inserter(remarks));
  std::ranges::move(part.skipped, std::back_inserter(skipped));
}

Dataset mismatch(Dataset& dataset, int64_t chunk, const LengthLimits& limits) {
  const int64_t count = std::ssize(dataset.rows);
  Dataset mismatched{.origin = dataset.origin, .rows = std::vector<Row>(count)};
  for (int64_t i = 0; i < count; ++i) {
    Row& row = dataset.rows[i];
    const int64_t partner = i % chunk > 0 ? i - 1 : std::min(i + chunk, count) - 1;
    row.mismatched = &(mismatched.rows[i] = {row.prompt, dataset.rows[partner].answers, row.line});
    cut_to_fit(*row.mismatched, limits);
  }
  return mismatched;
}

void part_pairs(std::vector<Row>& rows) {
  constexpr int64_t kLinesInBlock = 1000;
  std::vector<Row> ordered;
  std::vector<Row> rejected;
  ordered.reserve(rows.size());
  const auto close_block = [&] {
    std::ranges::move(rejected, std::back_inserter(ordered));
    rejected.clear();
  };
  int64_t lines = 0;
  for (Row& row : rows) {
    if (!ordered.empty() && row.line == ordered.back().line) {
      rejected.push_back(std::move(row));
      continue;
    }
    if (lines++ % kLinesInBlock == 0) close_block();
    ordered.push_back(std::move(row));
  }
  close_block();
  rows = std::move(ordered);
}

}  // namespace preftune
