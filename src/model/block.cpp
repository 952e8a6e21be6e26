#include "model/block.h"

#include <utility>

#include "base/random.h"
#include "nn/attention.h"
#include "nn/delta_net.h"
#include "nn/mlp.h"
#include "nn/mlp_and_moe.h"
#include "nn/moe.h"
#include "nn/per_layer_gate.h"
#include "nn/tiled.h"

namespace preftune::model {
namespace {

// One overload for each alternative of LayerSpec's mixer and ffn.
struct MakeSublayer {
  using Result = std::unique_ptr<nn::Sublayer>;

  const nn::LayerContext& context;
  const std::string& prefix;
  const spec::ModelSpec& model;
  nn::RopeTables& rope;

  Result operator()(const spec::AttentionSpec& attention) const {
    return std::make_unique<nn::Attention>(context, prefix, model.hidden, attention, model.norm, rope);
  }
  Result operator()(const spec::DeltaNetSpec& net) const {
    return std::make_unique<nn::DeltaNet>(context, prefix, model.hidden, net, model.norm.epsilon);
  }
  Result operator()(const spec::MlpSpec& mlp) const {
    return std::make_unique<nn::Mlp>(context, prefix, model.hidden, mlp);
  }
  Result operator()(const spec::MoeSpec& moe) const {
    return std::make_unique<nn::Moe>(context, prefix, model.hidden, moe);
  }
  Result operator()(const spec::MlpAndMoeSpec& both) const {
    return std::make_unique<nn::MlpAndMoe>(context, prefix, model.hidden, both, model.norm);
  }
};

}  // namespace

Block::Block(const nn::LayerContext& context, const spec::ModelSpec& model, size_t layer, nn::RopeTables& rope)
    : device_(context.device),
      group_(context.parameters.begin_group()),
      residual_scale_(model.layers[layer].residual_scale),
      dropout_(context.tuning.residual_dropout) {
  const spec::LayerSpec& own = model.layers[layer];
  const std::string prefix = model.block_prefix(layer);
  const RandomStream seeds = RandomStream(0).fork("residual").fork(layer);
  // What is gathered over ranks must be dense.
  const int64_t spare_cols = context.sequence_parallel && context.tensor.size() > 1 ? 0 : context.spare_cols();
  // Parameters are laid out in the order of their declarations, so a sublayer is made only after its first norm.
  const auto append = [&](const spec::NormPlacement& norms, bool parallel, const auto& make_sublayer) {
    Branch branch{.dropout_seed = static_cast<uint32_t>(seeds.bits(branches_.size())), .parallel = parallel};
    if (!norms.pre.empty()) {
      branch.pre_norm.emplace(context, prefix + norms.pre, model.hidden, model.norm, spare_cols);
    } else if (!parallel) {
      branch.pre_norm.emplace(device_);
    }
    branch.sublayer = make_sublayer();
    if (!norms.post.empty())
      branch.post_norm.emplace(context, prefix + norms.post, model.hidden, model.norm, context.between_layers());
    branches_.push_back(std::move(branch));
  };
  const MakeSublayer make{context, prefix, model, rope};
  append(own.mixer_norms, false, [&] { return std::visit(make, own.mixer); });
  append(own.ffn_norms, own.parallel, [&] { return std::make_unique<nn::Tiled>(device_, std::visit(make, own.ffn)); });
  if (own.per_layer_gate) {
    const spec::PerLayerGateSpec& gate = *own.per_layer_gate;
    append(gate.norms, false, [&] {
      return std::make_unique<nn::PerLayerGate>(context, prefix, model.hidden, gate, static_cast<int64_t>(layer));
    });
  }
  if (own.has_scalar) scalar_.emplace(context, prefix);
}

nn::Flops Block::flops(const nn::TextLengths& text) const {
  nn::Flops sum;
  for (const Branch& branch : branches_) sum = sum + branch.sublayer->flops(text);
  return sum;
}

void Block::drop(const Branch& branch, const nn::TokenLayout& layout, const Tensor& out, const Tensor& in) const {
  const Tensor keys = layout.dropout_keys.slice_cols(layout.split.mine(layout.dropout_keys.cols));
  device_.run(op::Dropout{.out = out, .in = in, .row_keys = keys, .seed = branch.dropout_seed, .rate = dropout_});
}

// [tokens, hidden], for all tokens.
Buffer Block::input_of(size_t branch, const nn::TokenLayout& layout, const Saved& saved) const {
  return layout.split.gather(branches_[reads(branch)].pre_norm->output_of(saved[reads(branch)].pre_norm));
}

// Runs the norm before any branch but the first. Unless the branch is parallel, `before` joins the residual stream.
void Block::enter(size_t branch, Buffer& before, Saved& saved) const {
  const Branch& own = branches_[branch];
  if (!own.pre_norm) return;
  const Buffer joins = own.parallel ? Buffer() : std::exchange(before, {});
  saved[branch].pre_norm = own.pre_norm->forward(saved[reads(branch - 1)].pre_norm.sum, joins);
}

// Returns the branch as it joins the residual stream.
Buffer Block::forward_branch(const Branch& branch, const Tensor& in, const nn::TokenLayout& layout,
                             const nn::CacheAccess* cache, SavedBranch& saved) const {
  Buffer out = branch.sublayer->forward(in, layout, cache, saved.sublayer);
  if (branch.post_norm) {
    saved.before_post_norm = std::exchange(out, device_.activations(out.rows, out.cols));
    branch.post_norm->forward(out, saved.before_post_norm);
  }
  if (residual_scale_ != 1) device_.run(op::Scale{out, out, residual_scale_});
  if (drops(layout)) drop(branch, layout, out, out);
  return out;
}

// From the gradient of forward_branch()'s result, which is left as it is, to that of this rank's rows of its input.
Buffer Block::backward_branch(size_t index, const nn::TokenLayout& layout, Saved& saved, const Tensor& gradient) const {
  const Branch& branch = branches_[index];
  SavedBranch& own = saved[index];
  const bool changes = drops(layout) || residual_scale_ != 1 || branch.post_norm;
  Buffer inner =
      changes ? device_.activations(gradient.rows, gradient.cols, gradient.spare_cols) : Buffer::borrow(gradient);
  Tensor latest = gradient;
  if (drops(layout)) drop(branch, layout, inner, std::exchange(latest, inner));
  if (residual_scale_ != 1) device_.run(op::Scale{inner, std::exchange(latest, inner), residual_scale_});
  if (branch.post_norm) branch.post_norm->backward(inner, own.before_post_norm, latest);
  const Buffer out_gradient = layout.split.gather(std::move(inner));
  const Buffer in = input_of(index, layout, saved);
  return branch.sublayer->backward(std::move(own.sublayer), layout, in, out_gradient);
}

// The residual stream before the last branch joins it. It is only borrowed if the backward pass needs it.
Buffer Block::take_residual(nn::Keep keep, Saved& saved) const {
  const size_t last = reads(branches_.size() - 1);
  Buffer& residual = saved[last].pre_norm.sum;
  const bool stays = keep >= nn::Keep::kForSelectiveRecompute || (keep == nn::Keep::kForFullRecompute && last == 0);
  return stays ? Buffer::borrow(residual) : std::move(residual);
}

HiddenState Block::forward(HiddenState in, const nn::TokenLayout& layout, const nn::CacheAccess* cache, nn::Keep keep,
                           Saved& saved) const {
  using enum nn::Keep;
  saved.resize(branches_.size());
  saved.front().pre_norm = branches_.front().pre_norm->forward(in.residual, in.branch);
  in = {};
  HiddenState out;
  for (size_t i = 0; i < branches_.size(); ++i) {
    if (i > 0) enter(i, out.branch, saved);
    Buffer result =
        forward_branch(branches_[i], input_of(i, layout, saved), layout, i == 0 ? cache : nullptr, saved[i]);
    saved[i].sublayer->trim(keep);
    if (branches_[i].parallel) add(result, out.branch);
    out.branch = std::move(result);
  }
  out.residual = take_residual(keep, saved);
  for (SavedBranch& branch : saved) {
    if (keep < kEverything) branch.pre_norm.out = {};
    if (keep >= kForSelectiveRecompute) continue;
    branch.before_post_norm = {};
    if (keep == kOutputOnly || &branch != &saved.front()) branch.pre_norm = {};
  }
  if (scalar_) {
    const Buffer unscaled = std::exchange(out.residual, device_.empty(DType::kFp32, out.branch.rows, out.branch.cols));
    scalar_->scale(out.residual, unscaled);
    scalar_->scale(out.branch, out.branch);
  }
  return out;
}

void Block::recompute(const nn::TokenLayout& layout, Saved& saved) const {
  saved.front().pre_norm.out = branches_.front().pre_norm->output_of(saved.front().pre_norm);
  Buffer before;
  for (size_t i = 0; i < branches_.size(); ++i) {
    const Branch& branch = branches_[i];
    if (i > 0) enter(i, before, saved);
    const bool is_last = i + 1 == branches_.size();
    if (is_last) before = {};
    const Buffer in = input_of(i, layout, saved);
    if (is_last && !branch.post_norm) return branch.sublayer->recompute(in, layout, saved[i].sublayer);
    Buffer result = forward_branch(branch, in, layout, nullptr, saved[i]);
    if (branch.parallel && !is_last) add(result, before);
    before = std::move(result);
  }
}

Buffer Block::backward(Saved saved, const nn::TokenLayout& layout, Buffer gradient,
                       const Tensor& residual_gradient) const {
  if (scalar_) {
    scalar_->scale(residual_gradient, residual_gradient);
    device_.run(op::Copy{gradient, residual_gradient});  // As the norm after this block has made it.
  }
  Buffer of_shared_input;  // From a branch without a norm of its own.
  for (size_t i = branches_.size(); i-- > 0;) {
    const Branch& branch = branches_[i];
    Buffer through = backward_branch(i, layout, saved, gradient);
    if (!of_shared_input.empty()) add(through, std::exchange(of_shared_input, {}));
    if (branch.pre_norm) branch.pre_norm->backward(saved[i].pre_norm, through, residual_gradient);
    saved[i] = {};
    if (!branch.pre_norm) {
      of_shared_input = std::move(through);
    } else if (!branch.parallel) {
      gradient = std::move(through);
    }
  }
  return gradient;
}

}  // namespace preftune::model
