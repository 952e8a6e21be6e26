#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <functional>

#include "base/log.h"
#include "base/number_text.h"
#include "base/paths.h"
#include "checkpoint/damage.h"
#include "checkpoint/hdf5_file.h"
#include "checkpoint/manifest.h"
#include "io/digest.h"
#include "tensor/boxes.h"

namespace preftune::checkpoint {
namespace fs = std::filesystem;
namespace {

Damage unusable(const fs::path& file, const std::string& fault) {
  return Damage("{}: {}. Restore the file, or use another checkpoint.", file.string(), fault);
}

bool is_there(const fs::path& path) {
  std::error_code failure;
  const bool exists = fs::exists(path, failure);
  if (!failure) return exists;
  throw InputError("{}: cannot be read ({}). Check the path and its permissions.", path.string(), failure.message());
}

void check_size(const fs::path& path, const SavedFile& record) {
  if (!is_there(path)) throw unusable(path, "is missing");
  const int64_t bytes = io::File(path, io::File::Mode::kRead).size();
  if (bytes == record.bytes) return;
  throw unusable(path, fmt::format("is {}: it has {} bytes, where the manifest lists {}",
                                   bytes < record.bytes ? "truncated or from another checkpoint"
                                                        : "damaged or from another checkpoint",
                                   format_count(bytes), format_count(record.bytes)));
}

// A stream would take a failed read for the end of the file, which would look like damage.
std::string read_whole(const fs::path& path) {
  const io::File file(path, io::File::Mode::kRead);
  std::string bytes(file.size(), '\0');
  file.read(0, bytes.data(), std::ssize(bytes));
  return bytes;
}

void check_digest(const fs::path& path, const std::string& digest, const SavedFile& record) {
  if (digest != record.sha256) throw unusable(path, "is damaged: its checksum is not the one in the manifest");
}

std::unique_ptr<Hdf5File> open_shard(const fs::path& folder, const Manifest& manifest, int rank) {
  const fs::path path = folder / shard_file_name(rank);
  check_size(path, manifest.shards.at(rank));
  try {
    auto file = std::make_unique<Hdf5File>(path, Hdf5File::Mode::kRead);
    if (const std::string id = file->attribute("/", "checkpoint_id"); id != manifest.id) {
      throw unusable(path, fmt::format("is from another checkpoint: its id is {}, not {}", id, manifest.id));
    }
    if (const std::string writer = file->attribute("/", "rank"); writer != std::to_string(rank)) {
      throw unusable(path, fmt::format("is the shard of rank {}, under the wrong name", writer));
    }
    return file;
  } catch (const Hdf5Error& failure) {
    // HDF5 fails alike on bad bytes and on a bad read, and the checksum tells them apart.
    if (io::sha256(io::File(path, io::File::Mode::kRead)) != manifest.shards.at(rank).sha256)
      throw unusable(path, fmt::format("is damaged ({})", failure.what()));
    throw InputError("{}: is whole, but cannot be opened ({}). Run again.", path.string(), failure.what());
  }
}

Manifest read_manifest(const fs::path& folder) {
  if (!is_folder(folder)) {
    throw InputError("{}: is not a folder. Give a checkpoint-N folder.", folder.string());
  }
  const fs::path path = folder / kManifestFile;
  if (!is_there(path)) {
    const std::vector<fs::path> inside = list_checkpoints(folder);
    throw Damage("{}: has no {}, so it is not a whole checkpoint. Give {}.", folder.string(), kManifestFile,
                 inside.empty() ? "another checkpoint-N folder" : "one such as " + inside.front().string());
  }
  Manifest manifest = parse_manifest(read_whole(path), path);
  if (const std::string tensor = manifest.first_badly_covered(); !tensor.empty()) {
    throw unusable(path, fmt::format("is damaged: its pieces do not cover {} exactly once", tensor));
  }
  return manifest;
}

class SectionSource : public TensorSource {
 public:
  SectionSource(fs::path folder, std::shared_ptr<const Manifest> manifest, std::string section)
      : folder_(std::move(folder)), manifest_(std::move(manifest)), section_(std::move(section)) {}

  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override {
    const SavedTensor& stored = find(tensor);
    require_box(tensor, box, to);
    for (const SavedPiece& piece : stored.pieces) {
      const Box shared = intersect(box, piece.box);
      if (shared.size() == 0) continue;
      const Box place = relative_to(box, shared);
      const std::string dataset = dataset_name(section_, tensor.name, piece.box);
      try {
        read_converted(relative_to(piece.box, shared), stored.dtype, to.slice_rows(place.rows).slice_cols(place.cols),
                       [&](const Box& part, const Tensor& values) { shard(piece.rank).read(dataset, part, values); });
      } catch (const Hdf5Error& failure) {
        throw unusable(folder_ / shard_file_name(piece.rank),
                       fmt::format("{} in \"{}\" is damaged ({})", tensor.name, section_, failure.what()));
      }
    }
  }

 private:
  // Well below the usual limit of 1,024 descriptors, even with several sections open.
  static constexpr size_t kMaxOpenShards = 64;

  const SavedTensor& find(const TensorInfo& tensor) const {
    const auto section = manifest_->sections.find(section_);
    if (section == manifest_->sections.end() || !section->second.contains(tensor.name)) {
      throw InputError("{}: has no {} in \"{}\". Use the model and the settings with which it was saved.",
                       folder_.string(), tensor.name, section_);
    }
    const SavedTensor& stored = section->second.at(tensor.name);
    if (stored.shape != tensor.shape) {
      throw InputError(
          "{}: {} in \"{}\" has the shape {}, where {} is needed. Use the model and the settings with which it was "
          "saved.",
          folder_.string(), tensor.name, section_, format_shape(stored.shape), format_shape(tensor.shape));
    }
    return stored;
  }

  const Hdf5File& shard(int rank) {
    if (!open_.contains(rank)) {
      if (open_.size() == kMaxOpenShards) open_.erase(open_.begin());
      open_.emplace(rank, open_shard(folder_, *manifest_, rank));
    }
    return *open_.at(rank);
  }

  fs::path folder_;
  std::shared_ptr<const Manifest> manifest_;
  std::string section_;
  std::map<int, std::unique_ptr<Hdf5File>> open_;
};

}  // namespace

Checkpoint::Checkpoint(const fs::path& folder, int part, int parts)
    : folder_(folder),
      manifest_(std::make_shared<Manifest>(read_manifest(folder))),
      state_{.step = manifest_->step, .save_dtype = manifest_->save_dtype, .notes = manifest_->notes} {
  for (const auto& [name, record] : manifest_->model_files) {
    const fs::path path = folder / kModelFilesFolder / name;
    check_size(path, record);
    state_.model_files[name] = read_whole(path);
    check_digest(path, io::sha256(state_.model_files[name]), record);
  }
  for (int64_t index = 0; const auto& [rank, record] : manifest_->shards) {
    if (index++ % parts == part) open_shard(folder, *manifest_, rank);
  }
}

std::vector<TensorInfo> Checkpoint::tensors(const std::string& section) const {
  std::vector<TensorInfo> tensors;
  if (!manifest_->sections.contains(section)) return tensors;
  for (const auto& [name, tensor] : manifest_->sections.at(section)) tensors.push_back({name, tensor.shape});
  return tensors;
}

std::unique_ptr<TensorSource> Checkpoint::section(const std::string& name) const {
  return std::make_unique<SectionSource>(folder_, manifest_, name);
}

void Checkpoint::verify(int part, int parts) const {
  require(0 <= part && part < parts, "the part is one of the parts");
  Progress progress("checking", std::ssize(manifest_->shards));
  int64_t index = 0;
  for (const auto& [rank, record] : manifest_->shards) {
    if (index++ % parts != part) continue;
    const fs::path path = folder_ / shard_file_name(rank);
    check_digest(path, io::sha256(io::File(path, io::File::Mode::kRead)), record);
    progress.update(index, fmt::format("shard {} of {}", index, manifest_->shards.size()));
  }
}

std::vector<fs::path> list_checkpoints(const fs::path& output_dir) {
  constexpr std::string_view kPrefix = "checkpoint-";
  std::multimap<uint64_t, fs::path, std::greater<>> by_step;
  std::error_code failure;
  for (const fs::directory_entry& entry : fs::directory_iterator(output_dir, failure)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix) || !entry.is_directory()) continue;
    if (const auto step = exact_number<uint64_t>(name.substr(kPrefix.size()))) by_step.emplace(*step, entry.path());
  }
  if (failure && failure != std::errc::no_such_file_or_directory) {
    throw InputError("{}: cannot be read ({}). Check the path.", output_dir.string(), failure.message());
  }
  std::vector<fs::path> folders;
  folders.reserve(by_step.size());
  for (const auto& [step, folder] : by_step) folders.push_back(folder);
  return folders;
}

}  // namespace preftune::checkpoint
