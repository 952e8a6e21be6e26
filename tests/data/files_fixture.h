// Writes files into a scratch folder, and reads them through RecordFiles.
#pragma once

#include <fstream>
#include <nlohmann/json.hpp>

#include "data/files/json_lines.h"
#include "data/files/record_files.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace preftune::data {

namespace fs = std::filesystem;

class Files : public testing::Test {
 protected:
  using Json = nlohmann::ordered_json;
  using Texts = std::vector<std::string>;

  fs::path write(const std::string& name, std::string_view text) const {
    const fs::path path = folder_.path() / name;
    fs::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << text;
    return path;
  }

  // Rows {"id": first} and on.
  fs::path write_ids(const std::string& name, int first, int count) const {
    const bool table = name.ends_with(".csv");
    std::string text = table ? "id\n" : "";
    for (int id = first; id < first + count; ++id) {
      text += table ? fmt::format("{}\n", id) : fmt::format("{{\"id\": {}}}\n", id);
    }
    return write(name, text);
  }

  // Each record as compact JSON, or as its place and what is wrong with it.
  static Texts read(const DatasetSettings& settings, Part part = Part::kTraining) {
    RecordFiles files(settings, part);
    Texts rows;
    int64_t line = 0;
    while (const std::optional<Record> record = files.next()) {
      EXPECT_GT(record->line, std::exchange(line, record->line));
      try {
        if (!record->problem.empty()) throw InputError("{}", record->problem);
        rows.push_back(parse_json_line(record->json).dump());
      } catch (const InputError& failure) {
        rows.push_back(files.place(line, files.spans()) + ": " + failure.what());
      }
    }
    EXPECT_EQ(files.progress(), 1);
    return rows;
  }
  static Texts read(const fs::path& path) { return read(DatasetSettings{.training = {{path}}}); }
  Texts read(const std::string& name, std::string_view text) const { return read(write(name, text)); }

  // "0 1 2"
  static std::string ids(const DatasetSettings& settings, Part part = Part::kTraining) {
    std::string all;
    for (const std::string& row : read(settings, part)) all += (all.empty() ? "" : " ") + Json::parse(row)["id"].dump();
    std::erase(all, '"');
    return all;
  }
  std::string ids(const std::string& split, const std::string& config = "") const {
    return ids(DatasetSettings{.training = {{.name = folder_.path(), .split = split, .config = config}}});
  }

  ScratchFolder folder_;
  const Texts pairs_{R"({"prompt":"a, b","chosen":"1"})", R"({"prompt":"c\n\"d\"","chosen":"007"})"};
};

}  // namespace preftune::data
