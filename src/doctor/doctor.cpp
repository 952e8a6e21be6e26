#include "doctor/doctor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <set>
#include <sstream>
#include <thread>

#include "backend/cuda_module.h"
#include "base/output.h"
#include "base/words.h"
#include "doctor/collectives.h"
#include "doctor/host.h"
#include "doctor/kernels.h"
#include "parallel/cores.h"
#include "parallel/hosts.h"
#include "runtime/hardware.h"

namespace preftune::doctor {
namespace {

void append(Findings& findings, const Findings& more) { findings.insert(findings.end(), more.begin(), more.end()); }

class Doctor {
 public:
  explicit Doctor(const parallel::World& world) : world_(world), variables_(gpu_variables()) {}

  void examine(const runtime::RuntimeSettings& settings) {
    print(fmt::format("Examining {}\n", everyone()));
    show("Hosts", [&] { return inspect_host(settings); });
    show("Placement", [&] { return inspect_placement(); });
    show("Devices", [&] { return open_device(settings); });
    if (hardware_) {
      show("Kernels", [&] { return check_kernels(hardware_->device().backend()); });
      show_collectives("all ranks", 0);
      if (world_.nodes() > 1 && hardware_->machine().ranks_per_node > 1) {
        show_collectives("each node's ranks", static_cast<int>(world_.node().max(world_.rank())));
      }
    }
    world_.run_and_agree([&] {
      if (failures_ > 0) throw Error("{} failed. The report says what to try.", counted(failures_, "check"));
    });
    print(fmt::format("All checks passed, with {}.", counted(warnings_, "warning")));
  }

 private:
  std::string everyone() const {
    std::vector<int> ranks(world_.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    return parallel::name_ranks(ranks, world_.hosts());
  }

  void print(const std::string& text) const {
    world_.on_first_rank([&] { print_result(text); });
  }

  // A finding is shown once, with the ranks that made it unless all did.
  void show(const std::string& title, const std::function<Findings()>& inspect) {
    const parallel::World::Phase phase(world_, "doctor: " + title);
    print(title);
    std::string mine;
    for (const Finding& finding : inspect())
      mine += fmt::format("{}{}{}", static_cast<int>(finding.grade), finding.text, '\0');
    world_.all().wait_for_all();
    const std::vector<std::string> all = world_.all().all_gather_text(mine);
    std::vector<std::string> lines;
    std::map<std::string, std::vector<int>> ranks_with;
    for (int rank = 0; rank < world_.size(); ++rank) {
      std::istringstream stream(all[rank]);
      for (std::string line; std::getline(stream, line, '\0'); ranks_with[line].push_back(rank)) {
        if (!ranks_with.contains(line)) lines.push_back(line);
      }
    }
    std::string text;
    for (const std::string& line : lines) {
      constexpr std::array kLabels{"", "warning: ", "FAILED: "};
      const auto grade = static_cast<Grade>(line[0] - '0');
      warnings_ += grade == Grade::kWarning ? 1 : 0;
      failures_ += grade == Grade::kFailure ? 1 : 0;
      const std::vector<int>& ranks = ranks_with[line];
      text += fmt::format("  {}{}{}\n", kLabels.at(line[0] - '0'),
                          std::ssize(ranks) == world_.size() ? "" : parallel::name_ranks(ranks, world_.hosts()) + ": ",
                          line.substr(1));
    }
    print(text);
  }

  Findings inspect_host(const runtime::RuntimeSettings& settings) {
    Findings findings;
    if (settings.device != runtime::DeviceKind::kCpu) {
      std::string why_no_gpu;
      module_ = load_cuda_module(default_cuda_module(), why_no_gpu);
      if (module_ != nullptr) {
        gpus_ = module_->device_count(why_no_gpu);
        findings.push_back({Grade::kFact, module_->versions().all});
      }
      findings.push_back({Grade::kFact, gpus_ > 0 ? counted(gpus_, "GPU") + " in sight" : "no GPU: " + why_no_gpu});
      append(findings, inspect_pci("/sys/bus/pci/devices", gpus_));
    }
    append(findings, inspect_memory_limits());
    append(findings, inspect_network(network_interfaces(), variables_, world_.nodes()));
    append(findings, inspect_variables(variables_));
    return findings;
  }

  Findings inspect_placement() const {
    const parallel::Cores cores = parallel::cores_of_this_rank(world_.node());
    Findings findings{{Grade::kFact, "cores " + parallel::in_runs(cores.allowed)}};
    if (cores.allowed.size() == 1 && static_cast<int>(std::thread::hardware_concurrency()) > world_.node().size()) {
      findings.push_back({Grade::kWarning,
                          "bound to one core, which its threads and NCCL's must share. Give mpirun --bind-to none, or "
                          "srun --cpus-per-task."});
    }
    if (cores.share < 0.999) {
      findings.push_back({Grade::kWarning,
                          "more ranks than cores, so each collective waits for the scheduler. Start fewer ranks, or "
                          "ask for more cores."});
    }

    const auto visible = variables_.find("CUDA_VISIBLE_DEVICES");
    const std::vector<std::string> views =
        world_.node().all_gather_text(visible == variables_.end() ? "all" : visible->second);
    const bool bound_by_slurm = std::getenv("SLURM_GPUS_PER_TASK") != nullptr && gpus_ == 1 && views.size() > 1;
    if (bound_by_slurm || std::set(views.begin(), views.end()).size() > 1) {
      findings.push_back(
          {Grade::kWarning,
           "the ranks of a node see different GPUs, and NCCL may fail to connect them. Use --gpus-per-node and not "
           "--gpus-per-task, and do not set CUDA_VISIBLE_DEVICES for each rank."});
    }
    return findings;
  }

  Findings open_device(const runtime::RuntimeSettings& settings) {
    try {
      hardware_.emplace(world_, settings);
    } catch (const parallel::SharedFailure& failure) {
      return {{Grade::kFailure, failure.what()}};
    }
    const DeviceInfo& info = hardware_->device().backend().info();
    const std::optional<int> gpu = hardware_->gpu();
    if (!gpu) return {{Grade::kFact, info.name}};
    std::vector<int> peers;
    for (int peer = 0; peer < gpus_; ++peer) {
      if (peer != *gpu && module_->has_peer_access(*gpu, peer)) peers.push_back(peer);
    }
    return {{Grade::kFact,
             fmt::format("GPU {}, {}, {}, {}; peer access to {}", *gpu, info.name, format_bytes(info.memory_bytes),
                         info.identity, peers.empty() ? "none" : parallel::in_runs(peers))}};
  }

  void show_collectives(const std::string& name, int colour) const {
    if (world_.size() == 1)
      return print("Collectives\n  none with one rank. Start the doctor as you start a job, with mpirun or srun.\n");
    const parallel::World::Phase phase(world_, "doctor: Collectives");
    print(fmt::format("Collectives of {}, by {}: time and bus bandwidth", name,
                      hardware_->collectives() == parallel::Collectives::kNccl ? "NCCL" : "MPI"));
    const parallel::Axis group(world_, colour, name, hardware_->device(), hardware_->collectives());
    const std::string table = group.size() > 1 ? time_collectives(group, hardware_->device()) + "\n" : "";
    const bool speaks = group.rank() == 0 && group.size() > 1;
    const std::string heading = group.size() == world_.size() ? "" : fmt::format("  on {}:\n", parallel::host_name());
    world_.all().wait_for_all();
    print(fmt::format("{}", fmt::join(world_.all().all_gather_text(speaks ? heading + table : ""), "")));
  }

  const parallel::World& world_;
  Variables variables_;
  CudaModule* module_ = nullptr;
  int gpus_ = 0;
  std::optional<runtime::Hardware> hardware_;
  int warnings_ = 0;
  int failures_ = 0;
};

}  // namespace

void examine(const parallel::World& world, const runtime::RuntimeSettings& settings) {
  Doctor(world).examine(settings);
}

}  // namespace preftune::doctor
