#include "runtime/hardware.h"

#include <algorithm>
#include <map>

#include "backend/cuda_module.h"
#include "base/error.h"
#include "base/log.h"
#include "cpu/cpu_backend.h"
#include "parallel/agreement.h"
#include "parallel/build_id.h"
#include "parallel/cores.h"
#include "parallel/hosts.h"

namespace preftune::runtime {
namespace {

DType choose_precision(std::optional<DType> asked, bool is_gpu, const DeviceInfo& device) {
  if (asked == DType::kBf16 && !device.runs_bf16)
    throw InputError("{} cannot compute in bf16. Set precision to auto, fp16 or fp32.", device.name);
  return asked.value_or(device.fast_bf16 ? DType::kBf16 : is_gpu ? DType::kFp16 : DType::kFp32);
}

}  // namespace

DType precision_on(const Machine& machine, std::optional<DType> asked) {
  const bool fast_bf16 = machine.gpu ? machine.runs_bf16 : make_cpu_backend(1)->info().fast_bf16;
  return choose_precision(asked, machine.gpu,
                          {.name = "the " + machine.name, .fast_bf16 = fast_bf16, .runs_bf16 = machine.runs_bf16});
}

Hardware::Hardware(const parallel::World& world, const RuntimeSettings& settings) : world_(world) {
  const parallel::World::Phase phase(world, "opening the device", "device");
  world.run_and_agree([&] { possible_layouts(settings.layout, world.size(), 1); });
  std::unique_ptr<Backend> backend = open_backend(settings);
  const DType precision = agree_on_precision(settings, backend->info());
  device_ = std::make_unique<Device>(std::move(backend), precision, &world.timers());
  const std::vector<int> sharers = ranks_on_this_device();
  collectives_ = choose_collectives(settings, sharers);
  sharers_ = std::ssize(sharers);
  machine_ = survey(settings);
}

// A CPU's rate is measured on this rank's own cores, while the other ranks do the same.
double Hardware::peak_flops() const {
  const double peak = device_->backend().peak_flops(device_->compute_type());
  if (kind_ == DeviceKind::kCpu) return peak;
  return gpu_peak_flops(device_->backend().info().name, device_->compute_type(), peak) / static_cast<double>(sharers_);
}

std::unique_ptr<Backend> Hardware::open_backend(const RuntimeSettings& settings) {
  CudaModule* module = nullptr;
  int gpus = 0;
  world_.run_and_agree([&] {
    if (settings.device == DeviceKind::kCpu) return;
    module = load_cuda_module(default_cuda_module(), why_no_gpu_);
    if (module == nullptr) return;
    module->watch_gpus([&watchdog = world_.all().watchdog()](double seconds) {
      watchdog.watch(parallel::Activity::kOnGpu, "", seconds);
    });
    gpus = module->device_count(why_no_gpu_);
  });
  const bool some_rank_has_one = world_.all().max(gpus) > 0;
  kind_ = settings.device.value_or(some_rank_has_one ? DeviceKind::kCuda : DeviceKind::kCpu);
  const int threads = parallel::threads_for_this_rank(world_.node());

  std::unique_ptr<Backend> backend;
  world_.run_and_agree([&] {
    if (kind_ == DeviceKind::kCpu) {
      backend = make_cpu_backend(threads);
      return;
    }
    if (gpus == 0) {
      throw InputError("no GPU can be used: {}. Give every rank a GPU, or set device to cpu.", why_no_gpu_);
    }
    gpu_ = world_.node().rank() % gpus;
    backend = module->open(*gpu_);
    world_.timers().mark_phases([module](const char* name) { module->begin_range(name); },
                                [module] { module->end_range(); });
  });
  if (kind_ == DeviceKind::kCuda) {
    cuda_build_ = parallel::build_id(module);
    checks_gpu_ = settings.checks_gpu;
    uses_cudnn_ = settings.uses_cudnn;
    parallel::require_same(world_,
                           {{"the CUDA module's build id", cuda_build_}, {"NCCL's version", module->versions().nccl}},
                           "build", "Install one build and one NCCL where all hosts see them.");
  }
  return backend;
}

std::vector<int> Hardware::ranks_on_this_device() const {
  // CPUs have no identity, so all the ranks of a node share one. Containers that count as nodes may share a GPU.
  const std::string node = fmt::format("the CPUs of rank {}", world_.node().max(world_.rank()));
  const std::vector<std::string> devices =
      world_.all().all_gather_text(kind_ == DeviceKind::kCpu ? node : device_->backend().info().identity);
  std::vector<int> ranks;
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (devices[rank] == devices[world_.rank()]) ranks.push_back(rank);
  }
  return ranks;
}

DType Hardware::agree_on_precision(const RuntimeSettings& settings, const DeviceInfo& info) const {
  DeviceInfo slowest = info;
  slowest.fast_bf16 = world_.all().max(info.fast_bf16 ? 0 : 1) == 0;
  DType precision = DType::kFp32;
  world_.run_and_agree([&] { precision = choose_precision(settings.precision, kind_ == DeviceKind::kCuda, slowest); });
  return precision;
}

parallel::Collectives Hardware::choose_collectives(const RuntimeSettings& settings,
                                                   const std::vector<int>& sharers) const {
  const bool on_gpus = kind_ == DeviceKind::kCuda;
  const parallel::Collectives collectives =
      settings.collectives.value_or(on_gpus ? parallel::Collectives::kNccl : parallel::Collectives::kMpi);

  world_.run_and_agree([&] {
    if (collectives != parallel::Collectives::kNccl) return;
    if (!on_gpus) throw InputError("collectives is nccl, but the job runs on CPUs. Set it to auto or mpi.");
    if (sharers.size() > 1) {
      throw InputError(
          "{} would share the GPU {} ({}), which NCCL does not allow. Start one rank for each GPU, or set "
          "collectives to mpi.",
          parallel::name_ranks(sharers, world_.hosts()), device_->backend().info().name,
          device_->backend().info().identity);
    }
  });
  return collectives;
}

Machine Hardware::survey(const RuntimeSettings& settings) const {
  const DeviceInfo& info = device_->backend().info();
  const std::string name = world_.all().broadcast_text(info.name);
  Machine machine =
      kind_ == DeviceKind::kCpu ? cpu_machine() : gpu_machine(name).value_or(typical_gpu_machine(info.memory_bytes));
  int64_t usable = machine.memory;
  if (machine.gpu) {
    world_.run_and_agree(
        [&] { usable = usable_gpu_memory(info.memory_bytes, device_->backend().free_bytes(), sharers_); });
    // A large context of our own also falls short of the total, by less than this.
    const int64_t short_by = world_.all().max(info.memory_bytes - usable);
    machine.memory_of_others = short_by > kLateCudaBytes ? short_by : 0;
  }
  const int64_t mine = usable / sharers_;
  machine.libraries = world_.all().broadcast_text(info.libraries);
  machine.memory = -world_.all().max(-std::min(mine, settings.device_memory.value_or(mine)));
  machine.host_memory = -world_.all().max(-host_memory_bytes());
  machine.apply(settings);
  machine.ranks = world_.size();
  machine.ranks_per_node = static_cast<int>(world_.all().max(world_.node().size()));
  return machine;
}

void Hardware::announce() const {
  constexpr int kMostLines = 8;
  std::map<std::string, int> ranks_on;
  for (const std::string& name : world_.all().all_gather_text(device_->backend().info().name)) ++ranks_on[name];
  log_info("ranks      {} on {} node{}, collectives by {}", world_.size(), world_.nodes(),
           world_.nodes() == 1 ? "" : "s", collectives_ == parallel::Collectives::kNccl ? "NCCL" : "MPI");
  log_info("device     {}, in {}{}", kind_ == DeviceKind::kCuda ? "cuda" : "cpu", name_of(device_->compute_type()),
           why_no_gpu_.empty() ? "" : fmt::format(" (no GPU: {})", why_no_gpu_));
  int lines = 0;
  for (const auto& [name, ranks] : ranks_on) {
    if (++lines <= kMostLines) log_info("           {} x {}", ranks, name);
  }
  if (lines > kMostLines) log_info("           and {} more", lines - kMostLines);
  if (machine_.gpu) log_info("           {}", machine_.libraries);
  if (machine_.memory_of_others > 0)
    log_info("           other processes hold about {} of a GPU", format_bytes(machine_.memory_of_others));
}

}  // namespace preftune::runtime
