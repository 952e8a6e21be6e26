#include "checkpoint/background_writer.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/timer.h"
#include "io/file.h"

namespace preftune::checkpoint {
namespace {

namespace fs = std::filesystem;
using Seconds = std::chrono::duration<double>;

constexpr double kSecondsToLeave = 2;
constexpr Seconds kFirstPause{0.002};
constexpr Seconds kLongestPause{0.5};

struct Abandoned : std::exception {};

fs::path entry_file(const fs::path& staging, int rank) { return staging / fmt::format("rank-{:05}.entry", rank); }

// Once the entry has its name, the first rank may commit the folder, so nothing must write there afterwards.
void leave_entry(const fs::path& staging, int rank, const std::string& entry) {
  const fs::path partial = entry_file(staging, rank) += ".partial";
  {
    io::File file(partial, io::File::Mode::kWrite);
    file.write(0, entry.data(), std::ssize(entry));
    file.sync();
  }
  fs::rename(partial, entry_file(staging, rank));
}

// By a listing: NFS checks a folder afresh when it is opened, but remembers for a minute that a name was not found.
bool holds_all_entries(const fs::path& staging, int ranks) {
  int count = 1;  // The first rank needs no file for its own entry.
  for (const fs::directory_entry& file : fs::directory_iterator(staging)) count += file.path().extension() == ".entry";
  return count == ranks;
}

}  // namespace

struct BackgroundWriter::Shared {
  struct Task {
    fs::path subject;
    std::function<void(const OnProgress&)> work;
  };

  void serve() {
    static_cast<void>(pthread_setname_np(pthread_self(), "checkpoint"));
    for (std::unique_lock lock(mutex);;) {
      changed.wait(lock, [&] { return closing || !tasks.empty(); });
      if (closing) return;
      const Task& task = tasks.front();
      restart_clock();
      running = true;
      lock.unlock();
      const std::string fault = attempt(task);
      lock.lock();
      if (failure.empty()) failure = fault;
      tasks.pop_front();
      running = abandoned = false;
      changed.notify_all();
    }
  }

  std::string attempt(const Task& task) {
    try {
      task.work([this] { note_progress(); });
    } catch (const Abandoned&) {
      return "";
    } catch (const std::exception& fault) {
      return fault.what();
    }
    return "";
  }

  void note_progress() {
    const std::scoped_lock lock(mutex);
    if (abandoned) throw Abandoned();
    restart_clock();
  }

  void write(const ShardOrder& order, const OnProgress& on_progress) {
    const fs::path staging = begin_checkpoint(order.folder, order.id);
    ShardWriter shard(staging, order.rank, order.id, on_progress);
    order.fill(shard);
    const std::string own = shard.finish();
    if (order.rank > 0) leave_entry(staging, order.rank, own);
    {
      const std::scoped_lock lock(mutex);
      entry = own;
      changed.notify_all();
    }
    if (order.rank > 0) return;
    const std::vector<std::string> entries = gather(staging, order.ranks, own);
    for (int rank = 1; rank < order.ranks; ++rank) io::remove_path(entry_file(staging, rank));
    note_progress();
    order.commit(entries);
  }

  // Waiting counts as progress: a stuck rank's own writer times out, and a dead rank is noticed in the next step.
  std::vector<std::string> gather(const fs::path& staging, int ranks, const std::string& own) {
    for (Seconds pause = kFirstPause; !holds_all_entries(staging, ranks); pause = std::min(2 * pause, kLongestPause)) {
      note_progress();
      std::unique_lock lock(mutex);
      changed.wait_for(lock, pause, [&] { return abandoned || !supplied.empty(); });
      if (!supplied.empty()) return std::move(supplied);
    }
    std::vector<std::string> entries{own};
    for (int rank = 1; rank < ranks; ++rank) entries.push_back(read_file(entry_file(staging, rank)));
    return entries;
  }

  // The caller of all that follow holds the mutex.
  void restart_clock() {
    quiet_seconds = 0;
    last_look = now_seconds();
  }

  double slice() const { return std::min(patience, 60.0) / 4; }

  // The time between two polls is capped, since the whole job may have been suspended in it.
  bool is_stuck() {
    if (!running) return false;
    const double now = now_seconds();
    quiet_seconds += std::min(now - std::exchange(last_look, now), 2 * slice());
    if (quiet_seconds < patience) return false;
    if (failure.empty()) {
      failure = fmt::format(
          "{}: the file system has not answered for {:.0f} s. If it is only slow, raise "
          "collective_timeout.",
          tasks.front().subject.string(), quiet_seconds);
    }
    return true;
  }

  void wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_done) {
    while (!is_done() && !is_stuck()) changed.wait_for(lock, Seconds(slice()));
  }

  void abandon() {
    tasks.resize(running ? 1 : 0);
    abandoned = running;
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> tasks;  // The running task stays at the front until it is done.
  bool running = false;
  bool abandoned = false;
  bool closing = false;
  double patience = 0;
  double quiet_seconds = 0;
  double last_look = 0;
  std::string entry;
  std::vector<std::string> supplied;
  std::string failure;
};

BackgroundWriter::BackgroundWriter(double patience) : shared_(std::make_shared<Shared>()) {
  shared_->patience = patience;
  thread_ = std::thread([shared = shared_] { shared->serve(); });
}

BackgroundWriter::~BackgroundWriter() {
  std::unique_lock lock(shared_->mutex);
  shared_->closing = true;
  shared_->abandon();
  const bool has_left = shared_->changed.wait_for(lock, Seconds(kSecondsToLeave), [&] { return !shared_->running; });
  lock.unlock();
  if (has_left) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

void BackgroundWriter::save(ShardOrder order) {
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->entry.clear();
    shared_->supplied.clear();
  }
  fs::path folder = order.folder;
  run(std::move(folder), [shared = shared_.get(), order = std::move(order)](const OnProgress& on_progress) {
    shared->write(order, on_progress);
  });
}

void BackgroundWriter::run(fs::path subject, std::function<void(const OnProgress&)> chore) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->tasks.push_back({std::move(subject), std::move(chore)});
  shared_->changed.notify_all();
}

BackgroundWriter::Status BackgroundWriter::status() {
  const std::scoped_lock lock(shared_->mutex);
  if (shared_->is_stuck() || !shared_->failure.empty()) return Status::kFailed;
  return shared_->tasks.empty() ? Status::kIdle : Status::kBusy;
}

std::string BackgroundWriter::wait_for_shard() {
  std::unique_lock lock(shared_->mutex);
  shared_->wait_until(lock, [&] { return !shared_->entry.empty() || shared_->tasks.empty(); });
  return shared_->failure.empty() ? shared_->entry : "";
}

void BackgroundWriter::supply(std::vector<std::string> entries) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->supplied = std::move(entries);
  shared_->changed.notify_all();
}

void BackgroundWriter::wait() {
  std::unique_lock lock(shared_->mutex);
  shared_->wait_until(lock, [&] { return shared_->tasks.empty(); });
}

void BackgroundWriter::abandon() {
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->abandon();
  }
  wait();
}

void BackgroundWriter::check() {
  const std::scoped_lock lock(shared_->mutex);
  if (!shared_->failure.empty()) throw Error("{}", shared_->failure);
}

}  // namespace preftune::checkpoint
