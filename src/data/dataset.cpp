#include "data/dataset.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/random.h"
#include "data/json_lines.h"

namespace preftune {

int64_t Dataset::tokens() const {
  int64_t count = 0;
  for (const Row& row : rows) count += row.tokens();
  return count;
}

std::string Dataset::fingerprint() const {
  RandomStream hash(rows.size());
  const auto absorb = [&](const Tokens& tokens) {
    hash = hash.fork(tokens.size());
    for (const int32_t token : tokens) hash = hash.fork(token);
  };
  for (const Row& row : rows) {
    absorb(row.prompt);
    for (const Tokens& answer : row.answers) absorb(answer);
  }
  return fmt::format("{:016x}", hash.bits(0));
}

std::string Dataset::serialize() const {
  std::string bytes;
  const auto put = [&](int64_t number) { bytes.append(reinterpret_cast<const char*>(&number), sizeof number); };
  const auto put_all = [&](const auto& values) {
    put(std::ssize(values));
    bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof values[0]);
  };
  put(cut_prompts);
  put(cut_answers);
  put(std::ssize(skipped));
  for (const std::string& message : skipped) put_all(message);
  for (const Row& row : rows) {
    put(row.line);
    put_all(row.prompt);
    put(std::ssize(row.answers));
    for (const Tokens& answer : row.answers) put_all(answer);
  }
  return bytes;
}

void Dataset::append_serialized(const std::string& bytes) {
  size_t at = 0;
  const auto get = [&] {
    int64_t number = 0;
    at += bytes.copy(reinterpret_cast<char*>(&number), sizeof number, at);
    return number;
  };
  const auto get_all = [&](auto& values) {
    values.resize(get());
    at += bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof values[0], at);
  };
  cut_prompts += get();
  cut_answers += get();
  for (int64_t left = get(); left > 0; --left) get_all(skipped.emplace_back());
  while (at < bytes.size()) {
    Row& row = rows.emplace_back();
    row.line = get();
    get_all(row.prompt);
    row.answers.resize(get());
    for (Tokens& answer : row.answers) get_all(answer);
  }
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

Dataset read_pairs(const std::filesystem::path& file, const RowEncoder& encoder, const DatasetSettings& settings,
                   int part, int parts) {
  Dataset dataset;
  for_each_line(file, part, parts, [&](int64_t number, std::string_view line) {
    try {
      Row row = encoder.encode_pair(parse_json_line(line));
      row.line = number;
      const Cuts cuts = cut_to_fit(row, settings.limits);
      dataset.cut_prompts += cuts.prompt ? 1 : 0;
      dataset.cut_answers += cuts.answer ? 1 : 0;
      dataset.rows.push_back(std::move(row));
    } catch (const InputError& failure) {
      std::string message = fmt::format("{}, line {}: {}", file.string(), number, failure.what());
      if (!message.ends_with('.')) message += '.';
      if (!settings.skip_bad_rows) throw InputError("{} Fix it, or set skip_bad_rows.", message);
      dataset.skipped.push_back(std::move(message));
    }
  });
  return dataset;
}

}  // namespace preftune
