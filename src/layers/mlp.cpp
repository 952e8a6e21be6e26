#include "layers/mlp.h"

namespace preftune {
namespace {

std::vector<Linear::Module> widening_modules(const std::string& prefix, const MlpSpec& spec, Range share) {
  std::vector<Linear::Module> modules;
  if (!spec.gate.empty()) modules.push_back({prefix + spec.gate, spec.inner, {{share}}});
  modules.push_back({prefix + spec.up, spec.inner, {{share}}});
  return modules;
}

}  // namespace

Mlp::Mlp(const LayerContext& context, const std::string& prefix, int64_t hidden, const MlpSpec& spec)
    : device_(context.device),
      activation_(spec.activation),
      share_(context.my_share_of(spec.inner)),
      widen_(context, widening_modules(prefix, spec, share_), hidden, {spec.bias}),
      down_(context, prefix + spec.down, hidden, spec.inner, share_, {spec.bias}) {}

void Mlp::activate(Record& record) const {
  record.activated = device_.activations(record.widened.rows, share_.size());
  device_.run(op::ActivationForward{record.activated, activation_input(record), multiplier(record), activation_});
}

Buffer Mlp::forward(const Tensor& in, const Tensor& dropout_keys, Record& record) const {
  record.widened = widen_.forward(in, dropout_keys, record.widen);
  activate(record);
  return down_.forward(record.activated, dropout_keys, record.down);
}

Mlp::Record Mlp::record_of(const Tensor& in, const Tensor& dropout_keys) const {
  Record record;
  record.widened = widen_.forward(in, dropout_keys, record.widen);
  activate(record);
  record.down = down_.record_of(record.activated, dropout_keys);
  return record;
}

Buffer Mlp::backward(Record record, const Tensor& in, const Tensor& out_gradient, const TokenSplit* split) const {
  if (record.activated.empty()) activate(record);
  Buffer activated_gradient = down_.backward(record.down, record.activated, out_gradient);
  record.activated = {};
  device_.run(op::ActivationBackward{.gate_gradient = activation_input(record),
                                     .up_gradient = multiplier(record),
                                     .out_gradient = activated_gradient,
                                     .gate = activation_input(record),
                                     .up = multiplier(record),
                                     .activation = activation_});
  activated_gradient = {};
  return widen_.backward(record.widen, in, record.widened, split);
}

}  // namespace preftune
