#include "datasets/shared_store.h"

#include <algorithm>
#include <optional>

#include "base/log.h"
#include "base/temporary_folder.h"
#include "data/store/token_cache.h"

namespace preftune::datasets {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBytesInMessage = 16 << 20;

// Returns, on all ranks, why the store could not be written, or nothing.
std::string write_store(const parallel::World& world, const fs::path& path, const std::string& key,
                        const FillStore& fill) {
  std::optional<data::StoreWriter> writer;
  std::string failure;
  world.on_first_rank([&] { failure = failure_to_write([&] { writer.emplace(path, key); }); });
  if (failure = world.all().broadcast_text(failure); !failure.empty()) return failure;
  return world.all().broadcast_text(fill(writer ? &*writer : nullptr));
}

// Sends the first rank's file to one rank of each node that lacks it, and returns where this node has it now.
fs::path copy_to_nodes(const parallel::World& world, const fs::path& path, bool node_lacks_it,
                       std::optional<TemporaryFolder>& folder) {
  std::optional<io::File> original;
  std::optional<io::File> copy;
  world.run_and_agree([&] {
    if (world.is_first()) original.emplace(path, io::File::Mode::kRead);
    if (!node_lacks_it || world.node().rank() != 0) return;
    if (!folder) folder.emplace();
    copy.emplace(folder->path() / "copy", io::File::Mode::kWrite);
  });
  const int64_t size = world.all().max(original ? original->size() : 0);
  std::vector<std::byte> bytes;
  for (int64_t offset = 0; offset < size; offset += kBytesInMessage) {
    bytes.resize(std::min(kBytesInMessage, size - offset));
    world.on_first_rank([&] { original->read(offset, bytes.data(), std::ssize(bytes)); });
    world.all().broadcast(bytes);
    world.run_and_agree([&] {
      if (copy) copy->write(offset, bytes.data(), std::ssize(bytes));
    });
  }
  return world.node().broadcast_text(copy ? copy->path().string() : "");
}

}  // namespace

std::string failure_to_write(const std::function<void()>& write) {
  try {
    write();
  } catch (const InputError&) {
    throw;
  } catch (const Error& failure) {
    return failure.what();
  }
  return "";
}

std::unique_ptr<data::RowStore> shared_store(const parallel::World& world, const std::string& cache_folder,
                                             const std::string& key, const FillStore& fill) {
  fs::path path = world.all().broadcast_text(cache_folder.empty() ? "" : data::store_path(cache_folder, key).string());
  std::unique_ptr<data::RowStore> store;
  world.on_first_rank([&] { store = path.empty() ? nullptr : data::RowStore::open(path, key); });
  if (!path.empty() && world.all().max(store ? 1 : 0) == 0) {
    if (const std::string failure = write_store(world, path, key, fill); !failure.empty()) {
      log_warning("the tokens are not cached, so set dataset_cache_dir to a folder with room. {}", failure);
      path.clear();
    }
  }
  std::optional<TemporaryFolder> temporary;  // An open file outlives its name.
  world.on_first_rank([&] { path.empty() ? void(temporary.emplace()) : data::keep_fresh(path); });
  if (path.empty()) {
    path = world.all().broadcast_text(temporary ? data::store_path(temporary->path(), key).string() : "");
    const std::string failure = write_store(world, path, key, fill);
    world.on_first_rank([&] {
      if (!failure.empty()) throw Error("{} Set dataset_cache_dir or TMPDIR to a folder with room.", failure);
    });
  }

  world.run_and_agree([&] {
    if (!store) store = data::RowStore::open(path, key);
  });
  if (world.all().max(store ? 0 : 1) > 0) {
    const fs::path copy = copy_to_nodes(world, path, world.node().max(store ? 0 : 1) > 0, temporary);
    world.run_and_agree([&] {
      if (!store) store = data::RowStore::open(copy, key);
      if (!store) throw Error("{}: cannot be read back. Set TMPDIR to a local folder.", copy.string());
    });
  }
  return store;
}

}  // namespace preftune::datasets
