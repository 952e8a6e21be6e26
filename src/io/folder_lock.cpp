#include "io/folder_lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <fstream>
#include <random>
#include <sstream>

#include "base/environment.h"
#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/timer.h"

namespace preftune::io {
namespace {

namespace fs = std::filesystem;
using Seconds = std::chrono::duration<double>;

constexpr double kBeatsOfSilence = 10;
// The ranks of a job that has just been killed may outlive their launcher by a moment.
constexpr double kBeatsToDie = 1.5;
constexpr double kLooksInBeat = 20;

// Opened afresh each time, which makes a network file system ask its server. Nothing if the file is not there.
std::optional<std::string> contents(const fs::path& path) {
  std::ifstream file(path);
  if (!file) return errno == ENOENT ? std::nullopt : std::optional<std::string>("");
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

LockHolder holder_in(const std::string& text) {
  LockHolder holder;
  std::istringstream lines(text);
  for (std::string* line : {&holder.description, &holder.boot, &holder.job}) std::getline(lines, *line);
  lines >> holder.restarts;
  return holder;
}

// A lock ends with its counter. One whose holder has died while it made the file is empty, or holds only zeros.
bool may_be_lock(const std::string& text) {
  constexpr size_t kCounterLine = 21;
  if (text.find_first_not_of('\0') == std::string::npos) return true;
  return text.size() > kCounterLine &&
         text.find_first_not_of("0123456789", text.size() - kCounterLine) == text.size() - 1;
}

// Nothing if the file is another user's, or if its file system gives the lock to all who ask.
std::optional<File> open_if_locks_exclude(const fs::path& path) {
  if (access(path.c_str(), W_OK) != 0) return std::nullopt;
  File file(path, File::Mode::kWrite);
  if (file.lock(/*wait=*/false) && File(path, File::Mode::kWrite).lock(/*wait=*/false)) return std::nullopt;
  return file;
}

InputError unwritable(const fs::path& folder, const std::string& reason) {
  return InputError("output_dir {}: cannot be written ({}). Choose another.", folder.string(), reason);
}

}  // namespace

LockHolder LockHolder::this_process() {
  std::array<char, 256> host{};
  const bool is_named = gethostname(host.data(), host.size() - 1) == 0;
  LockHolder holder{.description = fmt::format("process {} on {}", getpid(), is_named ? host.data() : "some host"),
                    .job = first_variable({"SLURM_JOB_ID"}).value_or("")};
  if (!holder.job.empty()) holder.description += ", Slurm job " + holder.job;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> holder.boot;
  std::istringstream(first_variable({"SLURM_RESTART_COUNT"}).value_or("0")) >> holder.restarts;
  return holder;
}

FolderLock::FolderLock(const fs::path& folder, const LockHolder& holder, double beat)
    : path_(fs::absolute(folder) / kLockFile), beat_(beat) {
  std::random_device entropy;
  record_ = fmt::format("{}\n{}\n{}\n{}\n{:08x}{:08x}\n", holder.description, holder.boot, holder.job, holder.restarts,
                        entropy(), entropy());
  try {
    while (!try_to_take()) clear_if_dead(holder);
    thread_ = std::thread([this] { keep_beating(); });
  } catch (...) {
    release();
    throw;
  }
}

// Creation is exclusive on every file system, even where flock() is not.
bool FolderLock::try_to_take() {
  const fs::path folder = path_.parent_path();
  std::error_code failure;
  for (fs::path path = folder; path.has_relative_path() && !fs::exists(path, failure); path = path.parent_path())
    made_.push_back(path);
  fs::create_directories(folder, failure);
  if (failure) throw unwritable(folder, failure.message());
  const int descriptor = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0 && errno == EEXIST) return false;
  if (descriptor < 0 || close(descriptor) != 0) throw unwritable(folder, last_system_error());
  try {
    file_.emplace(path_, File::Mode::kWrite).lock(/*wait=*/true);
    write_counter(0);
  } catch (const Error&) {
    const std::string reason = last_system_error();
    fs::remove(path_, failure);
    throw unwritable(folder, reason);
  }
  return true;
}

// Returns when the file is worth another try.
void FolderLock::clear_if_dead(const LockHolder& holder) const {
  const std::optional<std::string> seen = contents(path_);
  if (seen && !may_be_lock(*seen)) {
    throw InputError("{}: is another program's file, and preftune needs that name. Move it, or choose another folder.",
                     path_.string());
  }
  const LockHolder other = holder_in(seen.value_or(""));
  const auto refuse = [&](const std::string& text) {
    throw InputError("output_dir {} is in use by another job ({}). Wait for it to end, or choose another folder.",
                     path_.parent_path().string(), holder_in(text).description);
  };
  const bool is_earlier_self = !holder.job.empty() && other.job == holder.job && other.restarts < holder.restarts;
  std::optional<File> file = !other.boot.empty() && other.boot == holder.boot && !is_earlier_self
                                 ? open_if_locks_exclude(path_)
                                 : std::nullopt;
  if (file) {
    for (const Stopwatch waited; !file->lock(/*wait=*/false);
         std::this_thread::sleep_for(Seconds(beat_ / kLooksInBeat))) {
      if (waited.seconds() > kBeatsToDie * beat_) refuse(*seen);
    }
  } else if (seen && !is_earlier_self) {
    log_info("waiting up to {:.0f} s to see whether the job that left {} is alive", kBeatsOfSilence * beat_,
             path_.string());
    for (const Stopwatch waited; waited.seconds() < kBeatsOfSilence * beat_;) {
      std::this_thread::sleep_for(Seconds(beat_ / kLooksInBeat));
      const std::optional<std::string> now = contents(path_);
      if (!now) return;
      if (now != seen) refuse(*now);
    }
  }
  std::error_code failure;
  if (seen ? contents(path_) == seen : fs::is_symlink(path_)) fs::remove(path_, failure);
  if (failure) throw unwritable(path_.parent_path(), failure.message());
}

void FolderLock::write_counter(uint64_t count) {
  const std::string text = fmt::format("{}{:020}\n", record_, count);
  file_->write(0, text.data(), std::ssize(text));
  file_->sync();
}

void FolderLock::keep_beating() {
  static_cast<void>(pthread_setname_np(pthread_self(), "output-lock"));
  std::unique_lock lock(mutex_);
  for (uint64_t count = 1; !released_.wait_for(lock, Seconds(beat_), [&] { return releasing_; }); ++count) {
    try {
      write_counter(count);
    } catch (const Error&) {
      // The job meets the disk's fault in its own writes, and check() tells if the lock was lost meanwhile.
      continue;
    }
  }
}

void FolderLock::check() const {
  const std::optional<std::string> found = contents(path_);
  if (!found) throw Error("{} is gone, so another job may have used the folder, and this one ends.", path_.string());
  const std::string& text = *found;
  if (text.empty() || text.starts_with(record_)) return;
  throw Error("output_dir {} has been taken over by another job ({}), so this one ends.", path_.parent_path().string(),
              holder_in(text).description);
}

void FolderLock::release() noexcept {
  std::error_code ignored;
  if (file_ && contents(path_).value_or("").starts_with(record_)) fs::remove(path_, ignored);
  file_.reset();  // Until now NFS keeps the file, under another name.
  for (const fs::path& folder : made_) rmdir(folder.c_str());
}

FolderLock::~FolderLock() {
  {
    const std::scoped_lock lock(mutex_);
    releasing_ = true;
  }
  released_.notify_all();
  thread_.join();
  release();
}

}  // namespace preftune::io
