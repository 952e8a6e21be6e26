#include "doctor/kernels.h"

#include <map>

#include "base/words.h"
#include "cases/cases.h"
#include "cpu/cpu_backend.h"

namespace preftune::doctor {
namespace {

using cases::Case;

// Of each operation in each type. The table orders them by shape and variant, so an even spread meets most paths.
constexpr size_t kCasesOfAKind = 3;

// By operation.
std::map<std::string, std::vector<const Case*>> sample_of_cases(const DeviceInfo& device) {
  std::map<std::pair<std::string, DType>, std::vector<const Case*>> kinds;
  for (const Case& c : cases::all_cases()) {
    if (c.runs_on(device)) kinds[{c.name.substr(0, c.name.find('/')), c.dtype}].push_back(&c);
  }
  std::map<std::string, std::vector<const Case*>> sample;
  for (const auto& [kind, all] : kinds) {
    const size_t count = std::min(all.size(), kCasesOfAKind);
    for (size_t i = 1; i <= count; ++i) sample[kind.first].push_back(all[i * all.size() / (count + 1)]);
  }
  return sample;
}

}  // namespace

Findings check_kernels(Backend& backend) {
  const std::unique_ptr<Backend> cpu = backend.info().host_memory ? nullptr : make_cpu_backend(1);
  const char* reference = cpu ? "the CPU" : "plain loops";
  const auto sample = sample_of_cases(backend.info());
  Findings findings;
  int passed = 0;
  for (const auto& [operation, some] : sample) {
    for (const Case* c : some) {
      const std::string difference = compare(run_case(*c, backend), cpu ? run_on_host(*c, *cpu) : run_plain(*c));
      if (difference.empty()) {
        ++passed;
        continue;
      }
      findings.push_back(
          {Grade::kFailure,
           fmt::format("{} differs from {}: {}. If other hosts pass, report this one; if none does, report a bug.",
                       c->name, reference, difference.substr(0, difference.find('\n')))});
      break;
    }
  }
  findings.push_back(
      {Grade::kFact, fmt::format("{} of {} operations agree with {}, in {}", sample.size() - findings.size(),
                                 sample.size(), reference, counted(passed, "case"))});
  return findings;
}

}  // namespace preftune::doctor
