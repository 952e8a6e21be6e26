// The weights of a base model with an adapter added: W + scale B A, summed in fp32 and rounded once.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "hf/model_weights.h"
#include "tensor/weight_format.h"

namespace preftune::merge {

struct MergePlan {
  std::string base_name;            // For messages.
  std::vector<TensorInfo> trained;  // The adapter's tensors.
  double scale = 1;
  std::string embedding;  // The names of the two matrices that have a row for each token.
  std::string head;
  std::string per_layer_embedding;   // A third such matrix, which few models have.
  std::string score;                 // A reward model's weight that takes the place of `head`, or empty.
  bool tied = false;                 // The merged model has no head of its own.
  bool head_from_embedding = false;  // It has one, which starts as the base's embedding.
  std::set<std::string> quantised;   // Those of the base's tensors that go through `format` first.
  WeightFormat format = WeightFormat::kFloat;
};

// Holds the factors of one tensor at a time, and its codes if it has any.
class MergedWeights : public TensorSource {
 public:
  // Throws InputError if the base does not fit.
  MergedWeights(hf::ModelWeights& base, TensorSource& adapter, MergePlan plan);

  std::vector<TensorInfo> tensors() const;  // In the order of their names.

  // Whether rounding the sum to this 16-bit type keeps what the adapter has added.
  bool keeps_update_in(DType dtype);

  // The box has whole rows.
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override;

 private:
  struct Factors {
    TensorInfo a;  // [rank, in]
    TensorInfo b;  // [out, rank]
  };
  struct Weight {
    TensorSource* source;
    TensorInfo stored;  // As `source` names it.
    std::optional<Factors> factors;
  };

  void take_base(hf::ModelWeights& base);
  void take_score();
  void take_whole(const TensorInfo& tensor);
  void take_factors(const TensorInfo& a);
  bool is_of_head(const std::string& name) const;
  [[noreturn]] void refuse(const std::string& fault) const;

  void prepare(const std::string& name, const Weight& weight);
  void add_update(Range rows, int64_t rank, const Tensor& to) const;

  hf::ModelWeights& base_;
  TensorSource& adapter_;
  MergePlan plan_;
  std::map<std::string, Weight> weights_;

  std::string prepared_;  // The tensor that the members below belong to.
  std::vector<float> a_;  // Each row is padded with zeros to whole tiles.
  std::vector<float> b_;
  std::unique_ptr<Quantizer> quantizer_;
  std::vector<int32_t> code_words_;
  Tensor codes_;
};

}  // namespace preftune::merge
