// A thread that writes this rank's shard of a checkpoint while the rank goes on. It needs no communication: each rank
// leaves its entry in the staging folder, and the first rank's thread commits the checkpoint when all are there.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "checkpoint/checkpoint_writer.h"

namespace preftune::checkpoint {

struct ShardOrder {
  std::filesystem::path folder;  // The checkpoint's final name.
  std::string id;
  int rank = 0;
  int ranks = 1;
  std::function<void(ShardWriter&)> fill;
  std::function<void(const std::vector<std::string>& entries)> commit;  // Called on the first rank.
};

// One thread calls all the methods. Tasks run in the order in which they are given.
class BackgroundWriter {
 public:
  enum class Status : uint8_t { kIdle, kBusy, kFailed };

  // A task that makes no progress for `patience` seconds has failed, so no wait is endless.
  explicit BackgroundWriter(double patience);
  BackgroundWriter(const BackgroundWriter&) = delete;
  BackgroundWriter& operator=(const BackgroundWriter&) = delete;
  // Abandons the work. A thread that is stuck in the system is left behind.
  ~BackgroundWriter();

  // The last order must be done.
  void save(ShardOrder order);
  // `subject` is the path that messages name.
  void run(std::filesystem::path subject, std::function<void(const OnProgress&)> chore);

  Status status();

  // The entry of the last order's shard, once that is on the disk. Empty after a failure.
  std::string wait_for_shard();
  // Spares the first rank the search for the entries, which a network file system may be slow to show.
  void supply(std::vector<std::string> entries);
  // Until there is no task left, or the thread is stuck.
  void wait();
  // Drops the tasks that have not begun, and ends the present one when it next reports progress.
  void abandon();

  // Throws the first failure, if there was one.
  void check();

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

}  // namespace preftune::checkpoint
