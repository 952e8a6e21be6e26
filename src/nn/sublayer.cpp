#include "nn/sublayer.h"

#include <numeric>

namespace preftune::nn {

int64_t TextLengths::tokens() const { return std::accumulate(completions.begin(), completions.end(), prompt); }

Flops flops_of(int64_t weights, params::Role role) {
  return (role == params::Role::kTrained ? Flops{.trained = 2} : Flops{.frozen = 2}) * static_cast<double>(weights);
}

Flops flops_of(const PeftConfig& tuning, const std::string& prefix, const spec::LinearModule& module) {
  const std::string name = prefix + module.name;
  const int64_t factors = tuning.adapts(name) ? tuning.lora->rank * (module.outputs + module.inputs) : 0;
  return flops_of(module.outputs * module.inputs, tuning.linear_role()) + flops_of(factors, tuning.adapter_role());
}

Flops flops_of(const PeftConfig& tuning, const std::string& prefix, const std::vector<spec::LinearModule>& modules) {
  Flops sum;
  for (const spec::LinearModule& module : modules) sum = sum + flops_of(tuning, prefix, module);
  return sum;
}

}  // namespace preftune::nn
