// Keeps the ranks together while each samples its own share, by a series of sums of what they are doing. A rank that
// has finished waits for one sum at a time, so the watchdog limits the length of another's pass, and not all its work.
#pragma once

#include <array>
#include <vector>

#include "generate/engine.h"

namespace preftune::generate {

// A rank that is still sampling calls one of the first two methods again and again, and then meet() until nothing is
// left. In lockstep, where a pass is a collective of the data ranks, one that has no pass runs an idle one.
class Pace {
 public:
  // What is left to do, on a rank or on all.
  struct Work {
    int64_t sampling = 0;  // Ranks.
    int64_t other = 0;     // Ranks that serve programs.
    int64_t letters = 0;   // parallel::Mailbox::balance()

    bool is_none() const { return sampling == 0 && other == 0 && letters == 0; }
  };

  Pace(const parallel::Mesh& mesh, Engine& engine, bool lockstep)
      : ranks_(mesh.all), engine_(engine), lockstep_(lockstep) {}
  Pace(const Pace&) = delete;
  Pace& operator=(const Pace&) = delete;
  ~Pace();

  // Outside lockstep these wait for no one.
  void before_pass() { go_on(true); }
  void without_pass() { go_on(false); }

  // Waits for the others, and returns the sum. No rank does anything between giving its part and getting a sum in
  // which none is sampling, so such a sum describes one moment.
  Work meet(const Work& mine);

 private:
  void go_on(bool has_pass);
  void start(const Work& mine, bool has_pass);
  Work sum(const Work& mine, bool has_pass);

  const parallel::Communicator& ranks_;
  Engine& engine_;
  bool lockstep_;
  std::array<float, 4> counts_{};  // A Work, and the ranks that have a pass.
  std::vector<MPI_Request> pending_;
};

}  // namespace preftune::generate
