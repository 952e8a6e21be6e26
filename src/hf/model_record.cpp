#include "hf/model_record.h"

#include <fmt/ranges.h>
#include <sys/stat.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/files.h"
#include "base/log.h"
#include "base/paths.h"
#include "hf/adapter.h"
#include "hf/model_files.h"
#include "hf/model_weights.h"
#include "io/digest.h"
#include "io/file.h"
#include "io/set_aside.h"
#include "text/json_input.h"

namespace preftune::hf {
namespace fs = std::filesystem;
namespace {

constexpr const char* kModelRecordFormat = "preftune-model";
constexpr int64_t kChecksumBlocks = 1024;
constexpr int64_t kChecksumBlockBytes = 16 << 10;

// `read` takes an offset, and fills one block from there.
template <class Read>
std::string checksum_of_blocks(int64_t size, const Read& read) {
  std::string blocks(kChecksumBlocks * kChecksumBlockBytes, '\0');
  for (int64_t i = 0; i < kChecksumBlocks; ++i)
    read((size - kChecksumBlockBytes) * i / (kChecksumBlocks - 1), &blocks[i * kChecksumBlockBytes]);
  return io::sha256(blocks + std::to_string(size));
}

bool is_entry_point(std::string_view name) {
  return name == kAdapterWeightsFile || name == "adapter_model.bin" ||
         std::ranges::any_of(kWeightsFiles, [&](const WeightsFile& file) { return name == file.name; });
}

bool is_shard_name(std::string_view name) {
  const auto fits = [&](std::string_view pattern) {
    return std::ranges::equal(name, pattern, [](char letter, char expected) {
      return expected == '#' ? letter >= '0' && letter <= '9' : letter == expected;
    });
  };
  return fits("model-#####-of-#####.safetensors") || fits("pytorch_model-#####-of-#####.bin") ||
         fits("model.safetensors-#####-of-#####.safetensors");  // As Qwen3.5 is published.
}

bool is_weights_name(std::string_view name) { return is_entry_point(name) || is_shard_name(name); }

std::tuple<bool, bool, std::string> place_in_order(const std::string& name) {
  return {!is_entry_point(name), name == kModelRecordFile, name};
}

bool is_as_written(const ModelRecord& record, const fs::path& folder, const std::string& name) {
  const fs::path path = folder / name;
  return record.files.contains(name) && is_plain_file(path) && file_checksum(path) == record.files.at(name);
}

}  // namespace

ModelRecord ModelRecord::of_notes(const std::map<std::string, std::string>& notes, int64_t step) {
  ModelRecord record{RunIdentity::of_notes(notes), step};
  if (notes.contains(kModelCardNote)) record.card = ModelCard::parse(notes.at(kModelCardNote));
  record.card.step = step;
  return record;
}

std::string ModelRecord::text() const {
  const nlohmann::ordered_json json{{"format", kModelRecordFormat},
                                    {"step", step},
                                    {"ends_run", ends_run},
                                    {"dtype", dtype},
                                    {"dtype_was_asked", dtype_was_asked},
                                    {"files", files},
                                    {"sources", sources},
                                    {"job_id", job_id},
                                    {"identity", identity.entries},
                                    {"card", nlohmann::ordered_json::parse(card.json())}};
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::optional<ModelRecord> ModelRecord::parse(const std::string& text) {
  try {
    text::check_json_depth(text);
    const nlohmann::json json = nlohmann::json::parse(text);
    if (json.at("format") != kModelRecordFormat) return std::nullopt;
    ModelRecord record;
    json.at("identity").get_to(record.identity.entries);
    json.at("step").get_to(record.step);
    json.at("ends_run").get_to(record.ends_run);
    json.at("dtype").get_to(record.dtype);
    json.at("files").get_to(record.files);
    record.dtype_was_asked = json.value("dtype_was_asked", false);
    record.sources = json.value("sources", record.sources);
    record.job_id = json.value("job_id", "");
    record.card = ModelCard::parse(json.value("card", nlohmann::json()).dump());
    return record;
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::optional<ModelRecord> ModelRecord::in(const fs::path& folder) {
  return is_plain_file(folder / kModelRecordFile) ? parse(read_file(folder / kModelRecordFile)) : std::nullopt;
}

bool ModelRecord::has_weights_in(const fs::path& folder) const {
  return std::ranges::all_of(files, [&](const auto& file) {
    return !is_weights_name(file.first) || is_as_written(*this, folder, file.first);
  });
}

bool ModelRecord::is_whole_in(const fs::path& folder) const { return changed_in(folder).empty(); }

std::vector<std::string> ModelRecord::changed_in(const fs::path& folder) const {
  std::vector<std::string> changed;
  for (const auto& [name, checksum] : files) {
    if (!is_as_written(*this, folder, name)) changed.push_back(name);
  }
  return changed;
}

bool ModelRecord::can_be_made_again() const {
  return !sources.empty() &&
         std::ranges::all_of(sources, [](const auto& source) { return folder_stamp(source.first) == source.second; });
}

std::string folder_stamp(const fs::path& folder) {
  std::set<std::string> files;
  std::error_code unknown;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unknown)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.') || !is_plain_file(entry.path())) continue;
    // The time of the last change, which cp -p and touch cannot set back as they do that of the last write.
    struct stat status{};
    stat(entry.path().c_str(), &status);
    files.insert(fmt::format("{} {} {}.{}", name, status.st_size, status.st_ctim.tv_sec, status.st_ctim.tv_nsec));
  }
  return io::sha256(fmt::to_string(fmt::join(files, "\n")));
}

std::string file_checksum(const fs::path& file) {
  const io::File opened(file, io::File::Mode::kRead);
  const int64_t size = opened.size();
  if (size <= kChecksumBlocks * kChecksumBlockBytes) return io::sha256(opened);
  return checksum_of_blocks(size, [&](int64_t offset, char* to) { opened.read(offset, to, kChecksumBlockBytes); });
}

std::string content_checksum(std::string_view bytes) {
  if (std::ssize(bytes) <= kChecksumBlocks * kChecksumBlockBytes) return io::sha256(bytes);
  return checksum_of_blocks(std::ssize(bytes),
                            [&](int64_t offset, char* to) { bytes.copy(to, kChecksumBlockBytes, offset); });
}

bool is_part_of_model(std::string_view name) {
  return is_model_file(name) || is_weights_name(name) || name == kAdapterConfigFile || name == kModelRecordFile ||
         name == kSampleFingerprintFile;
}

std::vector<std::string> ModelInFolder::all() const {
  std::vector<std::string> names = foreign;
  names.insert(names.end(), ours.begin(), ours.end());
  std::ranges::sort(names, {}, place_in_order);
  return names;
}

bool has_weights(const std::vector<std::string>& names) { return std::ranges::any_of(names, is_weights_name); }

ModelInFolder find_model_files(const fs::path& folder) {
  std::vector<std::string> names = list_model_files(folder);
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    if (is_part_of_model(name) && !is_model_file(name)) names.push_back(name);
  }
  const std::optional<ModelRecord> record = ModelRecord::in(folder);
  if (record && has_own_card(folder)) names.emplace_back(kModelCardFile);
  std::ranges::sort(names, {}, place_in_order);
  ModelInFolder found;
  for (const std::string& name : names) {
    const bool is_ours =
        record && (name == kModelRecordFile || name == kModelCardFile || is_as_written(*record, folder, name));
    (is_ours ? found.ours : found.foreign).push_back(name);
  }
  return found;
}

void set_model_aside(const fs::path& folder, const std::vector<std::string>& names) {
  if (names.empty()) return;
  const fs::path aside = io::unused_earlier_name(folder / "model");
  for (const std::string& name : names) io::move_path(folder / name, aside / name);
  log_warning("what was in the new model's way is kept in {}: {}.", aside.string(), fmt::join(names, ", "));
}

void retire_model(const fs::path& folder) {
  if (!ModelRecord::in(folder)) return;
  const ModelInFolder found = find_model_files(folder);
  if (has_weights(found.all())) return set_model_aside(folder, found.all());
  for (const std::string& name : found.ours) io::remove_path(folder / name);
}

RunIdentity identity_of_adapter(const fs::path& folder) {
  // Where an adapter lies beside its model, the record may be the model's.
  const std::optional<ModelRecord> record = ModelRecord::in(folder);
  if (record && record->files.contains(kAdapterWeightsFile)) {
    if (!is_here(folder / kAdapterWeightsFile) || record->has_weights_in(folder)) return record->identity;
    throw InputError(
        "{}: has changed since step {} of its run wrote it, so {} no longer says what it was trained on. Make the "
        "adapter "
        "again from a checkpoint with preftune-merge or, if the change is yours, remove that record.",
        (folder / kAdapterWeightsFile).string(), record->step, kModelRecordFile);
  }
  if (!record && is_in_its_folder(folder / kModelRecordFile)) {
    throw InputError("{}: is damaged. Restore it, or make the adapter again from a checkpoint with preftune-merge.",
                     (folder / kModelRecordFile).string());
  }
  if (!is_here(folder / kSampleFingerprintFile)) return {};
  return RunIdentity::of_notes({{kBaseModel, read_file(folder / kSampleFingerprintFile)}});
}

}  // namespace preftune::hf
