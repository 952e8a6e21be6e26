#include "runtime/same_files.h"

#include <algorithm>
#include <array>
#include <fstream>

#include "base/log.h"
#include "hf/model_files.h"
#include "parallel/agreement.h"

namespace preftune::runtime {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kEndBytes = 64 << 10;

bool holds_weights(const fs::path& file) { return file.extension() == ".safetensors" || file.extension() == ".bin"; }

// A folder may also hold notes, logs and another trainer's state, which nothing reads.
bool is_read(const fs::path& file) {
  constexpr std::array kBeginnings{"config.",   "generation_config.", "adapter_",      "model",         "pytorch_model",
                                   "tokenizer", "special_tokens_",    "added_tokens.", "chat_template."};
  const std::string name = file.filename();
  return (holds_weights(file) || file.extension() == ".json" || file.extension() == ".jinja") &&
         std::ranges::any_of(kBeginnings, [&](const char* beginning) { return name.starts_with(beginning); });
}

// What cannot be read is left for its reader to report.
void add_file(parallel::Facts& facts, const fs::path& file) {
  std::error_code failure;
  const auto size = static_cast<int64_t>(fs::file_size(file, failure));
  if (failure) return;
  const int64_t head = holds_weights(file) ? std::min(size, kEndBytes) : size;
  const int64_t tail = std::min(size - head, kEndBytes);
  std::string bytes(head + tail, '\0');
  std::ifstream stream(file, std::ios::binary);
  if (!stream.read(bytes.data(), head).seekg(size - tail).read(bytes.data() + head, tail)) return;
  facts[file.filename()] =
      fmt::format("{} bytes with hash {:016x}", format_count(size), std::hash<std::string>()(bytes));
}

}  // namespace

void require_same_files(const parallel::World& world, const fs::path& path) {
  parallel::Facts facts;
  world.run_and_agree([&] {
    add_file(facts, path);
    std::error_code no_folder;
    for (const fs::directory_entry& entry : fs::directory_iterator(path, no_folder)) {
      if (is_read(entry.path())) add_file(facts, entry.path());
    }
    for (const std::string& name : hf::list_model_files(path)) {
      if (fs::path(name).has_parent_path()) add_file(facts, path / name);
    }
  });
  parallel::require_same(world, facts, "files at " + path.string(),
                         "Copy the same files to every host, or put them on a shared file system.");
}

}  // namespace preftune::runtime
