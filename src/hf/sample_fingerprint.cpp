#include "hf/sample_fingerprint.h"

#include <fmt/format.h>

#include "base/random.h"

namespace preftune::hf {

std::string sample_fingerprint(TensorSource& base, const spec::ModelSpec& model) {
  const std::string last_block = model.block_prefix(model.layers.size() - 1);
  const spec::LinearModule mixer_out =
      std::visit([&](const auto& mixer) { return spec::linear_modules_of(mixer, model.hidden).back(); },
                 model.layers.back().mixer);
  RandomStream hash(model.layers.size());
  for (const TensorInfo& tensor :
       {TensorInfo{model.names.embedding + ".weight", {model.vocabulary, model.hidden}},
        TensorInfo{last_block + mixer_out.name + ".weight", {model.hidden, mixer_out.inputs}}}) {
    std::vector<float> values(tensor.cols());
    base.read(tensor, {Range{0, 1}.shifted(tensor.rows() / 2), {0, tensor.cols()}}, view_of(values));
    // Rounded, since random weights may differ in their last bit from one C library to the next.
    for (const float value : values) hash = hash.fork(float_to_bf16(value) >> 4);
  }
  return fmt::format("{:016x}", hash.bits(0));
}

}  // namespace preftune::hf
