#include "runtime/gpu_check.h"

#include <fmt/ranges.h>

#include <fstream>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/timer.h"
#include "base/words.h"
#include "cases/job_checks.h"
#include "data/store/token_cache.h"
#include "io/digest.h"
#include "io/file.h"
#include "parallel/build_id.h"

namespace preftune::runtime {
namespace {

std::set<std::string> distinct_lines(std::istream& text) {
  std::set<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.insert(line);
  return lines;
}

// The names of the checks that this build has passed on this GPU with these libraries, a line each.
class PassedChecks {
 public:
  explicit PassedChecks(const Hardware& hardware) {
    const std::filesystem::path tokens = data::usual_cache_folder();
    if (tokens.empty()) return;
    static constexpr char kInThisProgram = 0;
    const DeviceInfo& gpu = hardware.device().backend().info();
    file_ = tokens.parent_path() / "gpu-checks" /
            io::sha256(fmt::format("{}\n{}\n{}\n{}\n{}", parallel::build_id(&kInThisProgram), hardware.cuda_build(),
                                   gpu.name, gpu.identity, gpu.libraries));
    std::ifstream text(file_);
    names_ = distinct_lines(text);
  }

  bool contains(const std::string& name) const { return names_.contains(name); }
  void insert(const std::string& name) { names_.insert(name); }

  // False if the cache cannot be written, which only costs the next job its few seconds.
  bool save() const {
    if (file_.empty()) return false;
    try {
      io::make_folder(file_.parent_path());
      write_file(file_, fmt::format("{}\n", fmt::join(names_, "\n")));
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

 private:
  std::filesystem::path file_;
  std::set<std::string> names_;
};

// Throws Error if the check fails. Returns whether the plain kernel had to stand in for cuBLASLt.
bool run_check(const cases::Check& check, Backend& gpu) {
  const int64_t fallbacks = gpu.fallback_products();
  std::string fault;
  try {
    fault = check.run(gpu);
  } catch (const Error& failure) {
    fault = failure.what();
  }
  if (fault.empty()) return gpu.fallback_products() > fallbacks;
  throw Error(
      "the GPU failed its check in {}: {}\n  GPU: {}, {}\n  Libraries: {}\n  Nothing has been computed. If the job "
      "passes "
      "on another GPU, report this one to the administrator. If it fails on all, report a bug in preftune.",
      check.name, fault, gpu.info().name, gpu.info().identity, gpu.info().libraries);
}

}  // namespace

void check_gpu(const Runtime& runtime, const std::function<void(const OperationObserver&)>& dry_run) {
  if (!runtime.hardware().checks_gpu()) return;
  const parallel::World& world = runtime.world();
  const parallel::World::Phase phase(world, "checking the GPU", "gpu_check");
  const Stopwatch stopwatch;
  std::set<std::string> operations;
  std::string slow_products;
  int64_t count = 0;
  int64_t run_now = 0;
  bool is_remembered = true;
  world.run_and_agree([&] {
    cases::JobChecks job;
    dry_run([&](const Operation& operation) { job.add(operation); });
    // A dry run loads no weights, which are rounded from fp32.
    job.add(op::Copy{Tensor::dense(nullptr, runtime.device().compute_type(), 1, 1),
                     Tensor::dense(nullptr, DType::kFp32, 1, 1)});
    PassedChecks passed(runtime.hardware());
    for (const cases::Check& check : job.checks()) {
      operations.insert(check.name.substr(0, check.name.find('/')));
      ++count;
      if (passed.contains(check.name)) continue;
      ++run_now;
      // A slow product is not remembered, so that every job names it.
      if (run_check(check, runtime.device().backend())) {
        slow_products += check.name + "\n";
      } else {
        passed.insert(check.name);
      }
    }
    if (run_now > 0) is_remembered = passed.save();
  });

  std::istringstream of_all_ranks(fmt::to_string(fmt::join(world.all().all_gather_text(slow_products), "")));
  if (const std::set<std::string> slow = distinct_lines(of_all_ranks); !slow.empty()) {
    log_warning("cuBLASLt has no algorithm for these matmuls, so a much slower kernel runs them: {}. Libraries: {}",
                fmt::join(slow, ", "), runtime.machine().libraries);
  }
  log_info("GPU check  {} agree with float64 in {} ({} run now, in {:.1f} s{})",
           counted(operations.size(), "operation"), counted(count, "case"), run_now, stopwatch.seconds(),
           is_remembered ? "" : "; the cache cannot be written");
}

}  // namespace preftune::runtime
