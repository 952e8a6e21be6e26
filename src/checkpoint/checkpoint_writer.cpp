#include "checkpoint/checkpoint_writer.h"

#include <fcntl.h>

#include <cstdio>
#include <future>

#include "base/files.h"
#include "base/paths.h"
#include "checkpoint/hdf5_file.h"
#include "checkpoint/manifest.h"
#include "checkpoint/run_files.h"
#include "io/digest.h"
#include "io/file.h"
#include "tensor/boxes.h"

namespace preftune::checkpoint {
namespace fs = std::filesystem;
namespace {

// Flushing as it goes bounds the dirty pages, and keeps each wait for the disk short enough to tell slow from stuck.
constexpr int64_t kBytesBetweenFlushes = int64_t{256} << 20;

fs::path without_last_slash(const fs::path& folder) { return folder.has_filename() ? folder : folder.parent_path(); }

fs::path hidden_beside(const fs::path& folder, std::string_view suffix) {
  fs::path path = without_last_slash(folder);
  return path.replace_filename(fmt::format(".{}.{}", path.filename().string(), suffix));
}

// Runs HDF5 calls that write `path`.
template <class Work>
auto writing(const fs::path& path, const Work& work) {
  try {
    return work();
  } catch (const Hdf5Error& failure) {
    throw Error("{}: cannot be written ({}). Check the disk's free space and your quota.", path.string(),
                failure.what());
  }
}

// A rename cannot replace a folder. Where the file system cannot exchange two, the old one steps aside first.
void publish_folder(const fs::path& staging, const fs::path& folder) {
  const fs::path replaced = hidden_beside(folder, "replaced");
  if (is_in_its_folder(folder) && !is_our_checkpoint(folder)) io::set_aside(folder);
  sync_to_disk(staging);
  if (renameat2(AT_FDCWD, staging.c_str(), AT_FDCWD, folder.c_str(), RENAME_EXCHANGE) == 0) {
    sync_to_disk(fs::absolute(folder).parent_path());
    remove_checkpoint(staging, folder);
  } else {
    if (fs::exists(folder)) {
      remove_checkpoint(replaced, folder);
      publish(folder, replaced);
    }
    publish(staging, folder);
  }
  remove_checkpoint(replaced, folder);
}

void add_shard(Manifest& manifest, const fs::path& staging, const std::string& entry) {
  const Manifest part = parse_manifest(entry, "a shard's entry");
  require(part.id == manifest.id && part.shards.size() == 1, "each entry is that of one shard of this checkpoint");
  const auto& [rank, record] = *part.shards.begin();
  require(manifest.shards.emplace(rank, record).second, "each rank has one entry");
  const fs::path path = staging / shard_file_name(rank);
  if (!fs::exists(path) || io::File(path, io::File::Mode::kRead).size() != record.bytes) {
    throw Error(
        "{}: rank {} wrote this, but the first rank does not see it whole. Use an output_dir that all hosts share.",
        path.string(), rank);
  }
  for (const auto& [section, tensors] : part.sections) {
    for (const auto& [name, tensor] : tensors) manifest.add(section, name, tensor);
  }
}

}  // namespace

fs::path staging_folder(const fs::path& final_folder, const std::string& checkpoint_id) {
  return hidden_beside(final_folder, checkpoint_id + ".partial");
}

fs::path begin_checkpoint(const fs::path& final_folder, const std::string& checkpoint_id) {
  fs::path staging = staging_folder(final_folder, checkpoint_id);
  io::make_folder(staging);
  return staging;
}

struct ShardWriter::Shard {
  Shard(fs::path file_path, int own_rank)
      : path(std::move(file_path)), rank(own_rank), file(path, Hdf5File::Mode::kCreate) {}

  fs::path path;
  int rank;
  Hdf5File file;
  Manifest entry;
  int64_t unflushed = 0;
};

ShardWriter::ShardWriter(const fs::path& staging, int rank, const std::string& checkpoint_id, OnProgress on_progress)
    : on_progress_(std::move(on_progress)) {
  const fs::path path = staging / shard_file_name(rank);
  writing(path, [&] {
    shard_ = std::make_unique<Shard>(path, rank);
    shard_->file.set_attribute("/", "checkpoint_id", checkpoint_id);
    shard_->file.set_attribute("/", "rank", std::to_string(rank));
  });
  shard_->entry.id = checkpoint_id;
}

ShardWriter::~ShardWriter() = default;

void ShardWriter::write(const std::string& section, const TensorInfo& tensor, const Box& box, const Tensor& values) {
  require(shard_ != nullptr, "the shard is not finished");
  require_box(tensor, box, values);
  SavedTensor stored{tensor.shape, values.dtype};
  if (box.size() > 0) {
    const std::string dataset = dataset_name(section, tensor.name, box);
    writing(shard_->path, [&] {
      shard_->file.write(dataset, values);
      shard_->file.set_attribute(dataset, "dtype", std::string(name_of(values.dtype)));
    });
    stored.pieces.push_back({shard_->rank, box});
  }
  shard_->entry.add(section, tensor.name, stored);
  if (shard_->unflushed += values.bytes(); shard_->unflushed >= kBytesBetweenFlushes) {
    sync_to_disk(shard_->path);
    shard_->unflushed = 0;
  }
  on_progress_();
}

std::string ShardWriter::finish() {
  require(shard_ != nullptr, "the shard is not finished");
  const std::unique_ptr<Shard> shard = std::move(shard_);
  writing(shard->path, [&] { shard->file.close(); });
  // The checksum is taken from the page cache while the disk catches up.
  std::future<void> synced = std::async(std::launch::async, sync_to_disk, shard->path);
  const io::File file(shard->path, io::File::Mode::kRead);
  shard->entry.shards[shard->rank] = {file.size(), io::sha256(file, on_progress_)};
  synced.get();
  return manifest_text(shard->entry);
}

void commit_checkpoint(const fs::path& final_folder, const std::string& checkpoint_id, const CheckpointState& state,
                       const std::vector<std::string>& shard_entries) {
  const fs::path staging = staging_folder(final_folder, checkpoint_id);
  Manifest manifest{checkpoint_id, state.step, state.save_dtype, state.notes};
  for (const std::string& entry : shard_entries) add_shard(manifest, staging, entry);
  if (const std::string tensor = manifest.first_badly_covered(); !tensor.empty()) {
    throw Error("internal error: the ranks did not save each element of {} exactly once", tensor);
  }
  hf::write_model_files(staging / kModelFilesFolder, state.model_files);
  for (const auto& [name, bytes] : state.model_files)
    manifest.model_files[name] = {std::ssize(bytes), io::sha256(bytes)};
  write_file(staging / kManifestFile, manifest_text(manifest));
  publish_folder(staging, without_last_slash(final_folder));
}

void restore_replaced_checkpoints(const fs::path& parent) {
  for (const fs::directory_entry& entry : fs::directory_iterator(parent)) {
    const std::string name = entry.path().stem();
    if (!name.starts_with(".checkpoint-") || entry.path().extension() != ".replaced") continue;
    if (!fs::exists(parent / name.substr(1))) publish(entry.path(), parent / name.substr(1));
  }
}

}  // namespace preftune::checkpoint
