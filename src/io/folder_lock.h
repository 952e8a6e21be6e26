// Keeps a second job out of a folder, by a file in it that names the holder. A holder that has died never keeps a job
// out: on the same host flock() tells, and elsewhere a counter in the file that has stopped.
#pragma once

#include <condition_variable>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "io/file.h"

namespace preftune::io {

inline constexpr const char* kLockFile = ".lock";

struct LockHolder {
  static LockHolder this_process();

  std::string description;  // For people: "process 4711 on node12, Slurm job 99"
  std::string boot;         // The same for all processes under one running kernel.
  std::string job;          // Slurm's id, or empty.
  int restarts = 0;         // How often that job has been requeued.
};

class FolderLock {
 public:
  // Makes the folder if need be. Throws InputError if it cannot be written, or if a living job holds it. The counter
  // moves every `beat` seconds, and has stopped when ten beats are missed.
  explicit FolderLock(const std::filesystem::path& folder, const LockHolder& holder = LockHolder::this_process(),
                      double beat = 2);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  // Also removes the folders that were made for it, if they are empty.
  ~FolderLock();

  // Throws Error if another job has taken this one for dead, or if the file is gone. Any thread may call it.
  void check() const;

 private:
  bool try_to_take();
  void clear_if_dead(const LockHolder& holder) const;
  void write_counter(uint64_t count);
  void keep_beating();
  void release() noexcept;

  std::filesystem::path path_;
  double beat_;
  std::string record_;  // All of the file but the counter.
  std::vector<std::filesystem::path> made_;
  std::optional<File> file_;
  std::mutex mutex_;
  std::condition_variable released_;
  bool releasing_ = false;
  std::thread thread_;
};

}  // namespace preftune::io
