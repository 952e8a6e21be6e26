#include "parallel/world.h"

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <set>
#include <string_view>

#include "base/log.h"
#include "parallel/deadline.h"
#include "parallel/hosts.h"
#include "parallel/mpi_status.h"

namespace preftune::parallel {
namespace {

constexpr double kDefaultTimeout = 300;
// MPI's start and end take seconds on a healthy cluster, however quick its collectives are.
constexpr double kShortestTimeoutForMpi = 15;

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// This rank's number as the launcher gives it, before MPI can.
std::string_view launched_as() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}) {
    if (!environment(name).empty()) return environment(name);
  }
  return "0";
}

Deadline limit(double seconds, std::string_view call, std::string_view advice, int status = 1) {
  return {seconds,
          fmt::format("rank {} on {} waited {:g} s in {}. {}", launched_as(), host_name(), seconds, call, advice),
          status};
}

// Open MPI spends a second probing networks, which a job on one node does not need. The user's settings win.
void spare_start_up_on_one_node() {
  const std::string_view size = environment("OMPI_COMM_WORLD_SIZE");
  const bool alone = size.empty() && environment("PMIX_RANK").empty() && environment("PMI_RANK").empty() &&
                     environment("SLURM_STEP_ID").empty();
  if (!alone && (size.empty() || size != environment("OMPI_COMM_WORLD_LOCAL_SIZE"))) return;
  setenv("OMPI_MCA_pml", "ob1", 0);
  setenv("OMPI_MCA_btl", "^ofi,openib,uct,usnic,tcp", 0);
  // Else Open MPI 4 starts a daemon, which only spawning needs, and which fails under a limit on the size of files.
  if (alone) setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
}

MPI_Comm duplicate_world(Watchdog& watchdog) {
  MPI_Comm copy = MPI_COMM_NULL;
  watchdog.watch_call("MPI's start-up", [&] { check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &copy), "MPI_Comm_dup"); });
  return copy;
}

void start_mpi(double timeout, Timers& timers) {
  const Timers::Phase phase(&timers, "start");
  const Deadline deadline = limit(timeout, "MPI_Init",
                                  "A rank that does not report the same has not started, or cannot be reached. If the "
                                  "job is only slow, raise collective_timeout.");
  // Cray's MPICH grants no more than this variable allows. The user's own setting wins.
  setenv("MPICH_MAX_THREAD_SAFETY", "multiple", 0);
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
  if (provided < MPI_THREAD_MULTIPLE) {
    throw Error(
        "this MPI library does not grant MPI_THREAD_MULTIPLE, which the watchdog needs. With Cray's MPICH, set "
        "MPICH_MAX_THREAD_SAFETY=multiple. Otherwise build with another library.");
  }
  check_mpi(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
}

void refuse_unconnected_tasks(int size) {
  const std::string_view tasks = environment("SLURM_STEP_NUM_TASKS");
  // mpirun starts its own daemons with srun, and their task count says nothing about ours.
  if (size > 1 || tasks.empty() || tasks == "1" || !environment("OMPI_COMM_WORLD_SIZE").empty()) return;
  throw InputError(
      "srun started {} tasks, but MPI sees each as a job of its own. Use `srun --mpi=pmix`, or mpirun inside the "
      "allocation.",
      tasks);
}

// Each would train the whole model, into the same folder.
void refuse_foreign_launcher(int size) {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    const std::string_view ranks = environment(name);
    if (size > 1 || ranks.empty() || ranks == "1") continue;
    throw InputError(
        "{} ranks were started, but MPI sees each as a job of its own: the launcher belongs to another MPI. Use the "
        "mpirun of the one that `preftune --version` names.",
        ranks);
  }
}

}  // namespace

World::World(Watchdog& watchdog, Timers& timers)
    : all_(duplicate_world(watchdog), "all ranks", watchdog, timers),
      hosts_(all_.all_gather_text(host_name())),
      node_(all_.split_by_node()) {
  watchdog.set_hosts(hosts_);
}

int World::nodes() const { return static_cast<int>(std::set(hosts_.begin(), hosts_.end()).size()); }

int World::run(const std::function<void(World&)>& program, const std::function<void(double&)>& prepare) {
  Timers timers;
  spare_start_up_on_one_node();
  mute_log(launched_as() != "0");
  double timeout = kDefaultTimeout;
  std::exception_ptr unprepared;
  try {
    const Deadline deadline = limit(timeout, "reading its options", "Check the recipe's file system.");
    if (prepare) prepare(timeout);
  } catch (const std::exception&) {
    unprepared = std::current_exception();
  }

  const double timeout_for_mpi = std::max(timeout, kShortestTimeoutForMpi);
  start_mpi(timeout_for_mpi, timers);
  int rank = 0;
  int size = 1;
  check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size");
  mute_log(rank != 0);

  Watchdog watchdog(rank, size, timeout);
  int status = 0;
  try {
    refuse_unconnected_tasks(size);
    refuse_foreign_launcher(size);
    status = run_watched(watchdog, timers, [&](World& world) {
      world.run_and_agree([&] {
        if (unprepared) std::rethrow_exception(unprepared);
      });
      program(world);
    });
  } catch (const std::exception& failure) {
    if (watchdog.has_fired()) watchdog.abort(1);
    status = exit_status_of(failure);
    mute_log(false);
    log_info("error{}: {}", size == 1 ? "" : fmt::format(" on rank {} ({})", rank, host_name()), failure.what());
    if (size > 1) watchdog.abort(status);
  }
  watchdog.finish();
  const Deadline deadline = limit(timeout_for_mpi, "MPI_Finalize",
                                  "The job's work is over, and all that it wrote is whole.", std::max(status, 1));
  check_mpi(MPI_Finalize(), "MPI_Finalize");
  return status;
}

int World::run_watched(Watchdog& watchdog, Timers& timers, const std::function<void(World&)>& program) {
  World world(watchdog, timers);
  int status = 0;
  try {
    program(world);
  } catch (const SharedFailure& failure) {
    log_info("{}: {}", failure.is_error() ? "error" : "stopped", failure.what());
    status = failure.status;
  }
  // The launcher ends the other ranks as soon as one has left with a failure, so the message must be out first.
  const Phase phase(world, "ending");
  world.all().wait_for_all();
  return status;
}

void World::run_and_agree(const std::function<void()>& work) const {
  std::string report;  // The exit status as one digit, then the message.
  try {
    work();
  } catch (const std::exception& failure) {
    if (all_.watchdog().has_fired()) throw;
    const int status = exit_status_of(failure);
    const std::string place = is_first() ? "" : fmt::format(" (on rank {}, {})", rank(), host_name());
    report = fmt::format("{}{}{}", status, failure.what(), place);
  }
  all_.wait_for_all();
  const auto first_failed = static_cast<int>(-all_.max(report.empty() ? -size() : -rank()));
  if (first_failed == size()) return;
  report = all_.broadcast_text(report, first_failed);
  throw SharedFailure(report[0] - '0', report.substr(1));
}

void World::stop(const std::string& message, int status) { throw SharedFailure(status, message); }

void World::on_first_rank(const std::function<void()>& work) const {
  run_and_agree([&] {
    if (is_first()) work();
  });
}

}  // namespace preftune::parallel
