// Tells slow work from none. It watches a thread from outside, through /proc, so the work needs no marks of its own.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <ctime>
#include <set>
#include <string>

namespace preftune::parallel {

// A thread is alive if it has used the processor, or is in a wait that ends by itself (a sleep, a poll) or at another
// program's pleasure (a file lock, a pipe or terminal that is a standard stream). One that waits for other threads is
// alive if they compute, move bytes or sleep. Where the system does not tell, it is taken to be alive.
class Pulse {
 public:
  struct Reading {
    bool alive = true;
    bool flushing = false;   // It waits for data to reach a disk, which shows no progress until it is done.
    std::string blocked_in;  // "reading /data/rows.jsonl"
  };

  // Watches the calling thread.
  Pulse();

  // What has happened since the last call. Always called by one and the same other thread.
  Reading take();

 private:
  Reading of_other_threads();

  pid_t thread_;
  clockid_t clock_{};
  std::set<std::string> standard_streams_;
  double thread_seconds_ = 0;
  double others_seen_at_ = 0;
  double others_seconds_ = 0;
  int64_t others_bytes_ = 0;
};

}  // namespace preftune::parallel
