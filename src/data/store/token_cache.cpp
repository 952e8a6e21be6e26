#include "data/store/token_cache.h"

#include <fmt/ranges.h>
#include <sys/stat.h>

#include <chrono>
#include <thread>

#include "base/environment.h"
#include "base/error.h"
#include "base/files.h"
#include "base/home_folder.h"
#include "io/digest.h"

namespace preftune::data {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr size_t kDigestLength = 64;
constexpr int64_t kQuicklyHashed = 1 << 20;
constexpr int64_t kWorthWaitingFor = 64 << 20;
// A file that is written twice within one tick of its file system's clock keeps its stamp.
constexpr auto kCoarsestTick = 2s;
constexpr auto kLifeOfUnusedStore = 60 * 24h;
constexpr auto kLifeOfAbandonedStore = 24h;

struct stat status_of(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0)
    throw InputError("{}: cannot be read ({}).", file.string(), last_system_error());
  return status;
}

std::string stamp_of(const struct stat& status) {
  return fmt::format("{} {} {}.{} {}.{}\n", status.st_ino, status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

std::string stamp_of(const RecordFiles& files) {
  std::string stamp;
  for (const fs::path& file : files.files()) stamp += stamp_of(status_of(file));
  return stamp;
}

// A large file is hashed once, and its digest is then found by its stamp.
std::string digest_of(const fs::path& file, const fs::path& cache) {
  const struct stat status = status_of(file);
  if (status.st_size <= kQuicklyHashed) return io::sha256(io::File(file, io::File::Mode::kRead));
  const fs::path note = cache / (io::sha256(fs::absolute(file).string() + stamp_of(status)) + ".digest");
  if (std::error_code absent; fs::file_size(note, absent) == kDigestLength) return read_file(note);

  using Clock = std::chrono::system_clock;
  const auto unsettled = [&] { return Clock::from_time_t(status.st_ctim.tv_sec) + kCoarsestTick - Clock::now(); };
  if (status.st_size >= kWorthWaitingFor && unsettled() <= kCoarsestTick) std::this_thread::sleep_for(unsettled());
  const bool is_settled = unsettled() <= 0s;
  std::string digest = io::sha256(io::File(file, io::File::Mode::kRead));
  try {
    io::make_folder(cache);
    if (is_settled) write_file(note, digest);
  } catch (const Error&) {
    return digest;  // The store cannot be written either, and that is reported.
  }
  return digest;
}

// The bindings name every field, so a new one cannot be left out of the key unawares.
std::string describe(const DatasetSettings& settings, Part part) {
  [[maybe_unused]] const auto& [limits, positions, skip_bad_rows, shape, training, held_out, eval_fraction, seed,
                                max_replies, text_field, completion_only_loss, assistant_only_loss, objectives,
                                cache_folder] = settings;
  const auto& [row, prompt, truncation, answer] = limits;
  std::string text =
      fmt::format("{} {} {} {} {} {} {} {} {} {}\n", row, prompt, static_cast<int>(truncation), answer, positions,
                  static_cast<int>(shape), max_replies, completion_only_loss, assistant_only_loss, text_field);
  for (const DataSource& source : settings.sources(part)) text += data::describe(source.mapping);
  return text;
}

}  // namespace

std::string usual_cache_folder() {
  if (const auto cache = first_variable({"XDG_CACHE_HOME"})) return expand_home(*cache) + "/preftune/tokens";
  const auto home = first_variable({"HOME"});
  return home ? *home + "/.cache/preftune/tokens" : "";
}

KeyedFiles::KeyedFiles(const DatasetSettings& settings, Part part, const std::string& encoder_identity)
    : records_(settings, part), stamp_(stamp_of(records_)) {
  std::string text = describe(settings, part) + io::sha256(records_.selection()) + io::sha256(encoder_identity);
  if (settings.cache_folder.empty()) {
    text += stamp_;  // The key need only tell this store from that of another job.
  } else {
    text += digest_of("/proc/self/exe", settings.cache_folder);
    for (const fs::path& file : records_.files()) text += digest_of(file, settings.cache_folder);
  }
  key_ = io::sha256(text);
}

void KeyedFiles::check_unchanged() const {
  if (stamp_of(records_) != stamp_)
    throw InputError("{}: changed while it was read. Start again when it is complete.", records_.origin());
}

fs::path store_path(const fs::path& folder, const std::string& key) { return folder / (key + ".tokens"); }

void keep_fresh(const fs::path& store) {
  const auto now = fs::file_time_type::clock::now();
  std::error_code failure;  // The cache may be another user's.
  fs::last_write_time(store, now, failure);
  for (fs::directory_iterator entry(store.parent_path(), failure), end; !failure && entry != end;
       entry.increment(failure)) {
    const fs::path& path = entry->path();
    const std::string name = path.filename().string();
    if (name.find_first_not_of("0123456789abcdef") != kDigestLength) continue;
    const bool is_partial = path.extension() == ".partial";
    if (!is_partial && path.extension() != ".tokens" && path.extension() != ".digest") continue;
    std::error_code gone;
    const auto used = entry->last_write_time(gone);
    if (!gone && used < now - (is_partial ? kLifeOfAbandonedStore : kLifeOfUnusedStore)) fs::remove(path, gone);
  }
}

}  // namespace preftune::data
