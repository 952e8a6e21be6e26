// The model as it is before the first step: the base's tensors, an adapter's on top, and what neither of them has.
#pragma once

#include <cstdint>
#include <memory>
#include <set>

#include "base/random.h"
#include "hf/adapter.h"
#include "hf/sample_fingerprint.h"
#include "params/random_weights.h"
#include "spec/model_spec.h"

namespace preftune::load {

class StartingWeights final : public TensorSource {
 public:
  // `config` is the base's own. `adapter` may be null: then LoRA's A is uniform in +-1 / sqrt(inputs), and its B zero.
  StartingWeights(std::unique_ptr<TensorSource> base, spec::ModelSpec config,
                  std::shared_ptr<hf::AdapterFolder> adapter, uint64_t seed);

  TensorSource& base() const { return *base_; }
  const spec::ModelSpec& base_config() const { return config_; }

  // A head that the base ties is a copy of its embedding, and a token beyond its vocabulary is the mean of the others.
  // A score head that nothing holds is normal, as transformers draws it, and a value head is zero.
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override;

  // The same, as if the adapter were new, so that it changes nothing.
  void read_without_adapter(const TensorInfo& tensor, const Box& box, const Tensor& to);

  std::string sample_fingerprint() const { return hf::sample_fingerprint(*base_, config_); }

 private:
  void initialise_adapter(const TensorInfo& tensor, const Box& box, const Tensor& to) const;
  void read_vocabulary(TensorInfo tensor, int64_t known, const Box& box, const Tensor& to);

  std::unique_ptr<TensorSource> base_;
  spec::ModelSpec config_;
  std::shared_ptr<hf::AdapterFolder> adapter_;
  std::set<std::string> in_adapter_;
  RandomStream random_;
  params::RandomWeights new_score_;
};

}  // namespace preftune::load
