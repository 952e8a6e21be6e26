#include "train/runtime.h"

#include <algorithm>
#include <map>

#include "backend/cuda_module.h"
#include "base/error.h"
#include "base/log.h"
#include "cpu/cpu_backend.h"
#include "parallel/cores.h"

namespace preftune {
namespace {

void check_tensor_size(int tensor_size, int ranks) {
  if (ranks % tensor_size == 0) return;
  std::string divisors = "1";
  for (int size = 2; size <= ranks; ++size) divisors += ranks % size == 0 ? fmt::format(", {}", size) : "";
  throw InputError("tensor_parallel_size {} does not divide the job's {} rank{}. Use one of {}, or start {} ranks.",
                   tensor_size, ranks, ranks == 1 ? "" : "s", divisors, round_up(ranks, tensor_size));
}

}  // namespace

Runtime::Runtime(const World& world, const RuntimeSettings& settings) : world_(world) {
  world.all().watchdog().set_timeout(settings.collective_timeout);
  world.together([&] { check_tensor_size(settings.tensor_parallel_size, world.size()); });
  std::unique_ptr<Backend> backend = open_backend(settings);
  const DType precision = choose_precision(settings, backend->info());
  device_ = std::make_unique<Device>(std::move(backend), precision);
  collectives_ = choose_collectives(settings);
  mesh_ = std::make_unique<Mesh>(world, settings.tensor_parallel_size, *device_, collectives_);
}

std::unique_ptr<Backend> Runtime::open_backend(const RuntimeSettings& settings) {
  CudaModule* module = nullptr;
  int gpus = 0;
  world_.together([&] {
    if (settings.device == DeviceKind::kCpu) return;
    module = load_cuda_module(default_cuda_module(), why_no_gpu_);
    if (module != nullptr) gpus = module->device_count(why_no_gpu_);
  });
  const bool some_rank_has_one = world_.all().max(gpus) > 0;
  kind_ = settings.device.value_or(some_rank_has_one ? DeviceKind::kCuda : DeviceKind::kCpu);
  const int threads = threads_for_this_rank(world_.node());

  std::unique_ptr<Backend> backend;
  world_.together([&] {
    if (kind_ == DeviceKind::kCpu) {
      backend = make_cpu_backend(threads);
      return;
    }
    if (gpus == 0) {
      throw InputError("no GPU can be used: {}. Give every rank a GPU, or set device to cpu.", why_no_gpu_);
    }
    backend = module->open(world_.node().rank() % gpus);
  });
  return backend;
}

DType Runtime::choose_precision(const RuntimeSettings& settings, const DeviceInfo& info) const {
  const bool all_have_bf16_units = world_.all().max(info.fast_bf16 ? 0 : 1) == 0;
  const DType precision = settings.precision.value_or(all_have_bf16_units ? DType::kBf16 : DType::kFp32);
  world_.together([&] {
    if (precision == DType::kBf16 && !info.runs_bf16) {
      throw InputError("{} cannot compute in bf16. Set precision to auto or fp32.", info.name);
    }
  });
  return precision;
}

Collectives Runtime::choose_collectives(const RuntimeSettings& settings) const {
  const bool on_gpus = kind_ == DeviceKind::kCuda;
  const Collectives collectives = settings.collectives.value_or(on_gpus ? Collectives::kNccl : Collectives::kMpi);
  const std::vector<std::string> gpus = world_.node().all_gather_text(device_->backend().info().identity);
  world_.together([&] {
    if (collectives != Collectives::kNccl) return;
    if (!on_gpus) throw InputError("collectives is nccl, but the job runs on CPUs. Set it to auto or mpi.");
    if (const auto sharers = std::ranges::count(gpus, gpus[world_.node().rank()]); sharers > 1) {
      throw InputError(
          "{} ranks would share the GPU {}, which NCCL does not allow. Start one rank for each GPU, or set "
          "collectives to mpi.",
          sharers, device_->backend().info().name);
    }
  });
  return collectives;
}

void Runtime::announce() const {
  constexpr int kMostLines = 8;
  std::map<std::string, int> ranks_on;
  for (const std::string& name : world_.all().all_gather_text(device_->backend().info().name)) ++ranks_on[name];
  log_info("ranks      {} on {} node{}: {} data x {} tensor, collectives by {}", world_.size(), world_.nodes(),
           world_.nodes() == 1 ? "" : "s", mesh_->data.size(), mesh_->tensor.size(),
           collectives_ == Collectives::kNccl ? "NCCL" : "MPI");
  log_info("device     {}, in {}{}", kind_ == DeviceKind::kCuda ? "cuda" : "cpu", name_of(device_->compute_type()),
           why_no_gpu_.empty() ? "" : fmt::format(" (no GPU: {})", why_no_gpu_));
  int lines = 0;
  for (const auto& [name, ranks] : ranks_on) {
    if (++lines <= kMostLines) log_info("           {} x {}", ranks, name);
  }
  if (lines > kMostLines) log_info("           and {} more", lines - kMostLines);
}

}  // namespace preftune
