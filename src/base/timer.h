// Wall-clock time that never runs backwards.
#pragma once

namespace preftune::inline base {

double now_seconds();

class Stopwatch {
 public:
  double seconds() const { return now_seconds() - started_; }

 private:
  double started_ = now_seconds();
};

}  // namespace preftune::inline base
