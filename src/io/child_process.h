// A shell line that runs beside a rank, with pipes for its three streams. It knows nothing of the MPI job, ignores the
// job's SIGUSR1, and ends with all that it has started when its owner goes, even if the rank is killed.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>

namespace preftune::io {

class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { reset(); }

  int get() const { return value_; }  // Negative once closed, which poll() skips.
  void reset(int value = -1);

 private:
  int value_ = -1;
};

// No method blocks, unless it takes seconds.
class ChildProcess {
 public:
  explicit ChildProcess(const std::string& shell_line);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  // For poll().
  int input() const { return input_.write.get(); }
  int output() const { return output_.read.get(); }
  int errors() const { return errors_.read.get(); }

  // Returns the number of bytes that the pipe took.
  size_t write(std::string_view bytes);
  size_t unread_input() const;  // The bytes that are still in that pipe.
  void close_input() { input_.write.reset(); }

  // Some of what has arrived. A stream that has ended is closed.
  std::string read_output() { return read(output_.read); }
  std::string read_errors() { return read(errors_.read); }

  // Such as "ended with status 3". Nothing if the shell still runs after so long.
  std::optional<std::string> wait_for_end(double seconds) const;

 private:
  struct Pipe {
    Pipe();
    Descriptor read;
    Descriptor write;
  };

  static std::string read(Descriptor& stream);

  Pipe input_;  // Its reading end stays open here too, so that writing never raises SIGPIPE.
  Pipe output_;
  Pipe errors_;
  Pipe lifeline_;  // Nothing is written. A guard in the child's group waits for it to close.
  pid_t group_ = 0;
};

}  // namespace preftune::io
