#include "io/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>
#include <vector>

#include "base/ascii.h"
#include "base/error.h"
#include "base/files.h"
#include "base/timer.h"

namespace preftune::io {
namespace {

// The child's descriptors are its three streams and then the lifeline.
constexpr int kChildDescriptors = 4;

// Slurm sends its warning to every process of a job, and an ignored signal stays so across exec. The guard is started
// from a subshell, so that it is no child of the user's program.
constexpr const char* kWrapper =
    "trap '' USR1 USR2\n"
    "( (read -r _ <&3; kill -s KILL 0) </dev/null >/dev/null 2>&1 & )\n"
    "exec /bin/sh -c \"$1\" 3<&-\n";

void check(bool succeeded, const char* call) {
  if (!succeeded) throw Error("{} failed for a child process: {}", call, last_system_error());
}

void check_spawn(int status) {
  if (status != 0) throw Error("/bin/sh could not be started: {}", std::strerror(status));
}

// A program that found these would take itself for a rank of the job.
bool belongs_to_the_job(std::string_view variable) {
  constexpr auto kPrefixes = std::to_array<std::string_view>(
      {"OMPI_", "OPAL_", "ORTE_", "PRTE_", "PMIX_", "PMI_", "HYDRA_", "MPI_LOCAL", "SLURM_PMI", "SLURM_MPI_TYPE=",
       "SLURM_STEP", "SLURM_PROCID=", "SLURM_LOCALID=", "SLURM_GTIDS=", "SLURM_NTASKS=", "SLURM_NPROCS="});
  return std::ranges::any_of(kPrefixes, [&](std::string_view prefix) { return variable.starts_with(prefix); });
}

// A reward program may run sampled code, so it gets the hub's token only if its shell line has the variable's name.
bool is_withheld_token(std::string_view variable, std::string_view shell_line) {
  const std::string_view name = variable.substr(0, variable.find('='));
  if (name != "HF_TOKEN" && name != "HUGGING_FACE_HUB_TOKEN") return false;
  std::string words(shell_line);
  std::ranges::replace_if(words, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '_'; }, ' ');
  return std::ranges::count(split_words(words), name) == 0;
}

std::vector<char*> child_environment(std::string_view shell_line) {
  std::vector<char*> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!belongs_to_the_job(*variable) && !is_withheld_token(*variable, shell_line)) variables.push_back(*variable);
  }
  variables.push_back(nullptr);
  return variables;
}

class Redirections {
 public:
  Redirections() { check_spawn(posix_spawn_file_actions_init(&actions_)); }
  Redirections(const Redirections&) = delete;
  Redirections& operator=(const Redirections&) = delete;
  ~Redirections() { posix_spawn_file_actions_destroy(&actions_); }

  // MPI's sockets are not all marked close-on-exec, and older C libraries cannot close a whole range here.
  void keep_only(const std::array<int, kChildDescriptors>& kept) {
    for (int i = 0; i < kChildDescriptors; ++i) check_spawn(posix_spawn_file_actions_adddup2(&actions_, kept[i], i));
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const int open = std::stoi(entry.path().filename());
      if (open >= kChildDescriptors) check_spawn(posix_spawn_file_actions_addclose(&actions_, open));
    }
  }

  const posix_spawn_file_actions_t* get() const { return &actions_; }

 private:
  posix_spawn_file_actions_t actions_{};
};

class Attributes {
 public:
  Attributes() { check_spawn(posix_spawnattr_init(&attributes_)); }
  Attributes(const Attributes&) = delete;
  Attributes& operator=(const Attributes&) = delete;
  ~Attributes() { posix_spawnattr_destroy(&attributes_); }

  // A process group of its own, and none of the signal settings of the rank.
  void start_afresh() {
    sigset_t signals;
    check(sigemptyset(&signals) == 0, "sigemptyset");
    check_spawn(posix_spawnattr_setsigmask(&attributes_, &signals));
    check(sigaddset(&signals, SIGPIPE) == 0 && sigaddset(&signals, SIGXFSZ) == 0, "sigaddset");
    check_spawn(posix_spawnattr_setsigdefault(&attributes_, &signals));
    check_spawn(posix_spawnattr_setpgroup(&attributes_, 0));
    check_spawn(
        posix_spawnattr_setflags(&attributes_, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF));
  }

  const posix_spawnattr_t* get() const { return &attributes_; }

 private:
  posix_spawnattr_t attributes_{};
};

}  // namespace

void Descriptor::reset(int value) {
  if (value_ >= 0) close(value_);
  value_ = value;
}

// Both ends lie above the child's descriptors, so that putting one in its place overwrites no other.
ChildProcess::Pipe::Pipe() {
  std::array<int, 2> ends{};
  check(pipe2(ends.data(), O_CLOEXEC) == 0, "pipe2");
  read.reset(ends[0]);
  write.reset(ends[1]);
  for (Descriptor* end : {&read, &write}) {
    const int moved = fcntl(end->get(), F_DUPFD_CLOEXEC, kChildDescriptors);
    check(moved >= 0, "fcntl");
    end->reset(moved);
  }
}

ChildProcess::ChildProcess(const std::string& shell_line) {
  for (const int ours : {input(), output(), errors()}) check(fcntl(ours, F_SETFL, O_NONBLOCK) == 0, "fcntl");
  Redirections redirections;
  redirections.keep_only({input_.read.get(), output_.write.get(), errors_.write.get(), lifeline_.read.get()});
  Attributes attributes;
  attributes.start_afresh();
  std::array<std::string, 5> words{"sh", "-c", kWrapper, "sh", shell_line};
  std::array<char*, 6> arguments{};
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  check_spawn(posix_spawn(&group_, "/bin/sh", redirections.get(), attributes.get(), arguments.data(),
                          child_environment(shell_line).data()));
  output_.write.reset();
  errors_.write.reset();
  lifeline_.read.reset();
}

// The shell is reaped only here, so until now the group's id cannot have gone to another process.
ChildProcess::~ChildProcess() {
  kill(-group_, SIGKILL);
  while (waitpid(group_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

size_t ChildProcess::write(std::string_view bytes) {
  const ssize_t taken = ::write(input(), bytes.data(), bytes.size());
  check(taken >= 0 || errno == EAGAIN || errno == EINTR, "write");
  return std::max<ssize_t>(taken, 0);
}

size_t ChildProcess::unread_input() const {
  int bytes = 0;
  check(ioctl(input_.read.get(), FIONREAD, &bytes) == 0, "ioctl");
  return bytes;
}

std::string ChildProcess::read(Descriptor& stream) {
  if (stream.get() < 0) return {};
  std::string bytes(1 << 16, '\0');
  const ssize_t count = ::read(stream.get(), bytes.data(), bytes.size());
  check(count >= 0 || errno == EAGAIN || errno == EINTR, "read");
  if (count == 0) stream.reset();
  bytes.resize(std::max<ssize_t>(count, 0));
  return bytes;
}

std::optional<std::string> ChildProcess::wait_for_end(double seconds) const {
  for (const Stopwatch watch;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    siginfo_t end{};
    check(waitid(P_PID, group_, &end, WEXITED | WNOHANG | WNOWAIT) == 0, "waitid");
    if (end.si_pid != 0 && end.si_code == CLD_EXITED) return fmt::format("ended with status {}", end.si_status);
    if (end.si_pid != 0) return fmt::format("was ended by signal {} ({})", end.si_status, strsignal(end.si_status));
    if (watch.seconds() >= seconds) return std::nullopt;
  }
}

}  // namespace preftune::io
