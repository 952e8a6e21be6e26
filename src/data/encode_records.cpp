#include "data/encode_records.h"

#include <atomic>
#include <future>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/range.h"
#include "data/files/json_lines.h"
#include "data/row_shapes.h"

namespace preftune::data {
namespace {

constexpr int64_t kRecordsInTask = 8;

void encode(const Record& record, const RowEncoder& encoder, const DatasetSettings& settings, Part part,
            Dataset& dataset) {
  try {
    if (!record.problem.empty()) throw InputError("{}", record.problem);
    ShapedRows shaped =
        shape_rows(parse_json_line(record.json), encoder, settings, settings.sources(part)[record.source].mapping);
    for (Example& row : shaped.rows) dataset.rows.emplace_back(std::move(row)).line = record.line;
    for (const Remark remark : shaped.remarks) dataset.remarks.push_back({record.line, remark});
    if (!shaped.form.empty()) ++dataset.forms[shaped.form];
  } catch (const InputError& failure) {
    dataset.skipped.push_back({record.line, failure.what()});
  }
}

}  // namespace

Dataset encode_records(std::span<const Record> records, const RowEncoder& encoder, const DatasetSettings& settings,
                       Part part, int threads) {
  std::vector<Dataset> results(ceil_div(std::ssize(records), kRecordsInTask));
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t task = next++; task < std::ssize(results); task = next++) {
      const int64_t end = std::min((task + 1) * kRecordsInTask, std::ssize(records));
      for (int64_t i = task * kRecordsInTask; i < end; ++i) encode(records[i], encoder, settings, part, results[task]);
    }
  };
  std::vector<std::future<void>> helpers;
  while (std::ssize(helpers) + 1 < std::min<int64_t>(threads, std::ssize(results)))
    helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();

  Dataset all;
  for (Dataset& result : results) all.append(std::move(result));
  return all;
}

}  // namespace preftune::data
