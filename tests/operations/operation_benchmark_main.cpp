// Times each operation of a training step and of a decode step, on a CPU or a GPU, beside its limit.
#include <boost/program_options.hpp>
#include <ctime>
#include <iostream>

#include "backend/cuda_module.h"
#include "base/error.h"
#include "base/timer.h"
#include "cpu/cpu_backend.h"
#include "operations/timings.h"

namespace preftune::cases {
namespace {

namespace po = boost::program_options;

std::unique_ptr<Backend> open_device(const po::variables_map& given) {
  const auto device = given["device"].as<std::string>();
  if (device == "cpu") {
    if (!given["module"].defaulted()) throw InputError("--module is for --device cuda.");
    if (given["threads"].as<int>() < 1) throw InputError("--threads must be at least 1.");
    return make_cpu_backend(given["threads"].as<int>());
  }
  if (device != "cuda") throw InputError("--device is \"{}\". Use cpu or cuda.", device);
  if (!given["threads"].defaulted()) throw InputError("--threads is for --device cpu.");
  std::string reason;
  CudaModule* module = load_cuda_module(given["module"].as<std::string>(), reason);
  if (module == nullptr || module->device_count(reason) == 0) throw InputError("{}", reason);
  return module->open(0);
}

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

struct Timer {
  // The best of several rounds. A round is long enough to hide the cost of waiting for a GPU.
  double seconds_per_run(const Timing& timing) const {
    constexpr double kRoundSeconds = 0.002;
    Operands operands(backend, timing.c.layout);
    const Operation operation = timing.c.prepare(operands);
    const auto time_round = [&](int runs) {
      const double start = clock();
      for (int i = 0; i < runs; ++i) run(backend, operation);
      backend.synchronize();
      return std::max(clock() - start, 1e-6) / runs;
    };
    time_round(1);
    double best = time_round(1);
    const Stopwatch total;
    for (int round = 0; seconds > 0 && (round < 2 || total.seconds() < seconds); ++round) {
      best = std::min(best, time_round(1 + static_cast<int>(kRoundSeconds / best)));
    }
    return best;
  }

  Backend& backend;
  double (*clock)();
  double seconds;
};

// The best that the device has been seen to do in a second.
struct Rates {
  double limit_of(const Timing& timing) const { return std::max(timing.flops / flops, timing.bytes / bytes); }
  const char* bound_of(const Timing& timing) const {
    return timing.flops / flops > timing.bytes / bytes ? "products" : "memory";
  }

  double flops = 0;
  double bytes = 0;
};

Rates measure_rates(const Timer& timer, ModelSize size, DType dtype) {
  Rates rates;
  for (const Timing& probe : rate_probes(size, dtype)) {
    const double seconds = timer.seconds_per_run(probe);
    rates = {std::max(rates.flops, probe.flops / seconds),
             std::max(rates.bytes, probe.flops > 0 ? 0 : probe.bytes / seconds)};
  }
  return rates;
}

ModelSize size_named(const std::string& name) {
  if (name == "tiny") return ModelSize::kTiny;
  if (name == "small") return ModelSize::kSmall;
  if (name == "large") return ModelSize::kLarge;
  throw InputError("--shape is \"{}\". Use tiny, small or large.", name);
}

// As in training, auto is the fastest that the device has.
DType precision_on(const DeviceInfo& device, const std::string& name) {
  if (name != "auto") return dtype_named(name);
  return device.fast_bf16 ? DType::kBf16 : device.host_memory ? DType::kFp32 : DType::kFp16;
}

std::string json_line(const Timing& timing, double seconds, const Rates& rates) {
  return fmt::format(R"({{"name":"{}","seconds":{},"limit_seconds":{},"bound":"{}","flops":{},"bytes":{},"sizes":{}}})",
                     timing.c.name, seconds, rates.limit_of(timing), rates.bound_of(timing), timing.flops, timing.bytes,
                     timing.sizes);
}

std::string table_line(const Timing& timing, double seconds, const Rates& rates) {
  const double limit = rates.limit_of(timing);
  return fmt::format("{:<44}{:>10.3f}{:>10}{:>9.1f}{:>10.3f}{:>9.0f}%  {}", timing.c.name, seconds * 1e3,
                     timing.flops > 0 ? fmt::format("{:.0f}", timing.flops / seconds / 1e9) : "-",
                     timing.bytes / seconds / 1e9, limit * 1e3, 100 * limit / seconds, rates.bound_of(timing));
}

void benchmark(const po::variables_map& given) {
  const ModelSize size = size_named(given["shape"].as<std::string>());
  const bool cpu_time = given.contains("cpu-time");
  if (cpu_time && (given["device"].as<std::string>() != "cpu" || given["threads"].as<int>() != 1)) {
    throw InputError("--cpu-time is for one thread of --device cpu.");
  }
  const auto backend = open_device(given);
  const DType dtype = precision_on(backend->info(), given["precision"].as<std::string>());
  if (dtype == DType::kInt32 || !Case{.dtype = dtype}.runs_on(backend->info())) {
    throw InputError("{} cannot compute in {}. Use another --precision.", backend->info().name, name_of(dtype));
  }
  const auto filter = given["filter"].as<std::string>();
  std::vector<Timing> timings = timing_cases(size, dtype);
  std::erase_if(timings, [&](const Timing& timing) {
    return timing.c.name.find(filter) == std::string::npos || !timing.c.runs_on(backend->info());
  });
  if (timings.empty())
    throw InputError("No case has \"{}\" in its name. Leave the filter out to see them all.", filter);

  const Timer timer{*backend, cpu_time ? cpu_seconds : now_seconds, given["seconds"].as<double>()};
  const double peak = backend->peak_flops(dtype);
  Rates rates = measure_rates(timer, size, dtype);
  // A CPU's peak is measured too, and a GPU's is its data sheet's.
  if (given["device"].as<std::string>() == "cpu") rates.flops = std::max(rates.flops, peak);
  const bool as_json = given.contains("json");
  if (as_json) {
    std::cout << fmt::format(R"({{"device":{:?},"precision":"{}","flops_per_second":{},"bytes_per_second":{}}})",
                             backend->info().name, name_of(dtype), rates.flops, rates.bytes);
  } else {
    std::cout << fmt::format(
                     "{}: peak {:.0f} GFLOP/s in {}. The limits are at {:.0f} GFLOP/s and {:.1f} GB/s, as measured\n",
                     backend->info().name, peak / 1e9, name_of(dtype), rates.flops / 1e9, rates.bytes / 1e9)
              << fmt::format("{:<44}{:>10}{:>10}{:>9}{:>10}{:>10}  bound by", "case", "ms", "GFLOP/s", "GB/s",
                             "limit ms", "of limit");
  }
  std::cout << '\n' << std::flush;
  for (const Timing& timing : timings)
    std::cout << (as_json ? json_line : table_line)(timing, timer.seconds_per_run(timing), rates) << '\n' << std::flush;
}

void run_command(int argc, char** argv) {
  const auto text = [](const std::string& fallback) { return po::value<std::string>()->default_value(fallback); };
  po::options_description options("usage: operation_benchmark [OPTIONS] [FILTER]");
  auto add = options.add_options();
  add("help", "show this");
  add("device", text("cpu"), "cpu or cuda");
  add("precision", text("auto"), "fp32, bf16, fp16, or auto: the fastest");
  add("threads", po::value<int>()->default_value(1), "threads of the CPU");
  add("cpu-time", "count one thread's CPU time, for a busy machine");
  add("shape", text("small"), "small (SmolLM2-135M), large (Llama-3-8B), or tiny to rehearse");
  add("seconds", po::value<double>()->default_value(0.25), "how long to repeat each case");
  add("json", "print a line of JSON for the device, and one for each case");
  // This program lies one folder deeper than preftune.
  const auto build = default_cuda_module().parent_path() / "../../..";
  add("module", text((build / "lib/preftune/cuda.so").lexically_normal()), "the CUDA module");
  add("filter", text(""), "run the cases whose names contain this");

  po::variables_map given;
  try {
    po::positional_options_description positional;
    po::store(po::command_line_parser(argc, argv).options(options).positional(positional.add("filter", 1)).run(),
              given);
  } catch (const po::error& error) {
    throw InputError("{}. See --help.", error.what());
  }
  if (given.contains("help")) {
    std::cout << options;
  } else {
    benchmark(given);
  }
}

}  // namespace
}  // namespace preftune::cases

int main(int argc, char** argv) {
  try {
    preftune::cases::run_command(argc, argv);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return dynamic_cast<const preftune::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
