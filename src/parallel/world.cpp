#include "parallel/world.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <string_view>

#include "base/log.h"
#include "parallel/mpi_status.h"

namespace preftune {
namespace {

constexpr int kStoppedStatus = 75;

// An end that every rank knows of.
struct SharedFailure : std::runtime_error {
  SharedFailure(int status, const std::string& message) : std::runtime_error(message), status(status) {}
  int status;
};

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string host_name() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "an unknown host";
}

// Open MPI spends a second probing networks, which a job on one node does not need. The user's settings win.
void skip_network_probes_on_one_node() {
  const std::string_view size = environment("OMPI_COMM_WORLD_SIZE");
  const bool alone = size.empty() && environment("PMIX_RANK").empty() && environment("PMI_RANK").empty() &&
                     environment("SLURM_STEP_ID").empty();
  if (!alone && (size.empty() || size != environment("OMPI_COMM_WORLD_LOCAL_SIZE"))) return;
  setenv("OMPI_MCA_pml", "ob1", 0);
  setenv("OMPI_MCA_btl", "^ofi,openib,uct,usnic,tcp", 0);
}

MPI_Comm duplicate_world() {
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &copy), "MPI_Comm_dup");
  return copy;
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

}  // namespace

World::World(int rank)
    : watchdog_(MPI_COMM_WORLD, rank), all_(duplicate_world(), "all ranks", watchdog_), node_(all_.split_by_node()) {
  std::vector<std::string> hosts = all_.all_gather_text(host_name());
  nodes_ = static_cast<int>(std::set(hosts.begin(), hosts.end()).size());
  watchdog_.set_hosts(std::move(hosts));
}

int World::run(const std::function<void(World&)>& program) {
  skip_network_probes_on_one_node();
  int provided = 0;
  int rank = 0;
  int size = 1;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided), "MPI_Init_thread");
  check_mpi(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size");
  mute_log(rank != 0);

  int status = 0;
  try {
    if (provided < MPI_THREAD_FUNNELED) throw Error("this MPI library does not allow threads. Build with another.");
    refuse_unconnected_tasks(size);
    World world(rank);
    program(world);
    world.all().wait_for_all();
  } catch (const SharedFailure& failure) {
    log_info("{}: {}", failure.status == kStoppedStatus ? "stopped" : "error", failure.what());
    status = failure.status;
    // The launcher ends the other ranks as soon as one has left, so the message must be out first.
    check_mpi(MPI_Barrier(MPI_COMM_WORLD), "MPI_Barrier");
  } catch (const std::exception& failure) {
    status = exit_status_of(failure);
    mute_log(false);
    log_info("error{}: {}", size == 1 ? "" : fmt::format(" on rank {} ({})", rank, host_name()), failure.what());
    if (size > 1) MPI_Abort(MPI_COMM_WORLD, status);
  }
  check_mpi(MPI_Finalize(), "MPI_Finalize");
  return status;
}

void World::together(const std::function<void()>& work) const {
  std::string report;  // The exit status as one digit, then the message.
  try {
    work();
  } catch (const std::exception& failure) {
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

void World::stop(const std::string& message) { throw SharedFailure(kStoppedStatus, message); }

void World::on_first_rank(const std::function<void()>& work) const {
  together([&] {
    if (is_first()) work();
  });
}

}  // namespace preftune
