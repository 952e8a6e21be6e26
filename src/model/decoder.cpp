#include "model/decoder.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "base/error.h"

namespace preftune::model {
namespace {

std::vector<Block> make_blocks(const nn::LayerContext& context, const spec::ModelSpec& config, nn::RopeTables& rope) {
  std::vector<Block> blocks;
  blocks.reserve(config.layers.size());
  for (size_t layer = 0; layer < config.layers.size(); ++layer) blocks.emplace_back(context, config, layer, rope);
  return blocks;
}

std::optional<PerLayerEmbedding> make_per_layer(const nn::LayerContext& context, const spec::ModelSpec& config) {
  if (!config.per_layer_embedding) return std::nullopt;
  return PerLayerEmbedding(context, config, *config.per_layer_embedding);
}

std::vector<int32_t> cache_slots(const data::PackedTokens& tokens) {
  std::vector<int32_t> slots(tokens.ids.size());
  for (const op::Segment& segment : tokens.segments) {
    const int32_t first = segment.key_begin + segment.key_count - segment.query_count;
    for (int32_t i = 0; i < segment.query_count; ++i)
      slots[segment.query_begin + i] = op::paged_row(tokens.pages.data(), first + i);
  }
  return slots;
}

}  // namespace

Decoder::Decoder(const nn::LayerContext& context, const spec::ModelSpec& config)
    : context_(context),
      config_(config),
      rope_(std::make_unique<nn::RopeTables>(context.device)),
      embedding_group_(context.parameters.begin_group()),
      embedding_(context, {context, config.names.embedding, config.vocabulary, config.hidden}, config.padding_token,
                 config.embedding_scale),
      per_layer_(make_per_layer(context, config)),
      blocks_(make_blocks(context, config, *rope_)),
      head_groups_{&context.parameters.begin_group()},
      final_norm_(context, config.names.final_norm, config.hidden, config.norm) {
  if (config.has_token_head) {
    if (config.tied_head) head_groups_.push_back(&embedding_group_);
    head_.emplace(context,
                  config.tied_head ? embedding_.table()
                                   : nn::VocabularyTable(context, config.names.head, config.vocabulary, config.hidden),
                  config.names.head, config.head);
  }
  if (const std::string& name = config.scalar_head; !name.empty()) {
    scalar_head_.emplace(context, name, config.hidden, config.scalar_head_bias, scalar_head_role());
  }
}

// PPO's value head is new, so it is trained even where LoRA freezes the rest.
params::Role Decoder::scalar_head_role() const {
  const std::string& name = config_.scalar_head;
  return name == spec::kValueHead ? context_.tuning.adapter_role() : context_.tuning.role_of(name);
}

Decoder::Saved Decoder::begin_pass(data::PackedTokens tokens, const PassSettings& settings, bool cached) {
  Device& device = context_.device;
  // A decode step has too few tokens to divide.
  const nn::SequenceParallel split(device, context_.tensor, context_.sequence_parallel && !cached);
  nn::ContextParallel context;
  if (context_.context_group != nullptr && !cached) context = {device, *context_.context_group};
  const int64_t count = round_up(std::ssize(tokens.ids), int64_t{split.parts()} * context.parts());
  while (std::ssize(tokens.ids) < count) tokens.append(data::Tokens{0});
  if (!tokens.dropout_keys.empty()) tokens.dropout_keys.resize(tokens.ids.size());
  if (const auto last = static_cast<uint64_t>(std::ranges::max(tokens.positions));
      std::cmp_greater_equal(last, rope_->positions())) {
    reserve_positions(static_cast<int64_t>(std::bit_ceil(last + 1)));
  }
  const Range mine = context.mine(count);
  const auto upload_mine = [&](std::span<const int32_t> values) {
    return device.upload(values.empty() ? view_of(values) : view_of(values).slice_cols(mine));
  };
  nn::TokenLayout layout{.split = split,
                         .context = context,
                         .tile_tokens = settings.tile_tokens,
                         .needs_routing = settings.needs_routing,
                         .segments = tokens.segments,
                         .device_segments = device.upload(op::fields_of(tokens.segments)),
                         .positions = upload_mine(tokens.positions),
                         .dropout_keys = upload_mine(tokens.dropout_keys)};
  Saved saved{.tokens = std::move(tokens), .mine = mine, .layout = std::move(layout), .keep = settings.keep};
  if (settings.offloads_inputs && settings.keep == nn::Keep::kForFullRecompute) saved.offloaded.emplace(device);
  return saved;
}

// Under ZeRO stage 3, each group's values arrive while the one before it computes.
Decoder::Saved Decoder::forward(const data::PackedTokens& tokens, const PassSettings& settings, const Cache* cache) {
  const nn::Keep keep = settings.keep;
  params::Parameters& parameters = context_.parameters;
  Saved saved = begin_pass(tokens, settings, cache != nullptr);
  const nn::TokenLayout& layout = saved.layout;
  std::optional<nn::RowScatter> to_slots;
  if (cache != nullptr) to_slots.emplace(context_.device, cache_slots(tokens));
  const bool has_states = cache != nullptr && !cache->states.empty();
  const Buffer state_rows = has_states ? context_.device.upload(view_of(tokens.state_rows)) : Buffer();
  const Buffer pages = context_.device.upload(view_of(tokens.pages));
  Range state_columns;

  params::Parameters::Unsharded current = parameters.unshard(embedding_group_);
  parameters.wait_for_params();
  params::Parameters::Unsharded next = parameters.unshard(blocks_.front().group());
  HiddenState state{layout.split.sum(embedding_.forward(saved.my_ids()))};
  if (per_layer_)
    saved.layout.per_layer_inputs = per_layer_->forward(saved.my_ids(), state.residual, layout, saved.per_layer);
  if (keep == nn::Keep::kOutputOnly) saved.per_layer = {};
  saved.blocks.resize(blocks_.size());
  for (size_t i = 0; i < blocks_.size(); ++i) {
    current = std::exchange(next, nullptr);
    parameters.wait_for_params();
    if (i + 1 < blocks_.size()) {
      next = parameters.unshard(blocks_[i + 1].group());
    } else {
      for (params::ParamGroup* group : head_groups_) saved.head_groups.push_back(parameters.unshard(*group));
    }
    state_columns = {state_columns.end, state_columns.end + blocks_[i].state_width()};
    nn::CacheAccess access;
    if (cache != nullptr)
      access = {cache->keys_and_values[i], pages, &*to_slots, cache->states.slice_cols(state_columns), state_rows};
    state = blocks_[i].forward(std::move(state), layout, cache == nullptr ? nullptr : &access, keep, saved.blocks[i]);
    if (saved.offloaded) saved.offloaded->after_forward(saved.blocks, i);
  }
  current.reset();
  parameters.wait_for_params();
  saved.final_norm = final_norm_.forward(state.residual, state.branch);
  saved.output = layout.split.gather(std::move(saved.final_norm.out));
  if (keep == nn::Keep::kOutputOnly) {
    saved.final_norm = {};
    saved.layout.per_layer_inputs = {};
    saved.layout.shared_key_values = {};
  }
  return saved;
}

void Decoder::backward(Saved saved, const std::function<void(const Tensor&)>& through_heads,
                       params::GradReducer& sum) const {
  require(saved.keep != nn::Keep::kOutputOnly, "the forward pass saved its activations");
  Device& device = context_.device;
  params::Parameters& parameters = context_.parameters;
  const nn::TokenLayout& layout = saved.layout;

  params::Parameters::Unsharded next = parameters.unshard(blocks_.back().group());
  Buffer gradient = std::move(saved.output);  // The heads have kept the rows that they need.
  device.run(op::Zero{gradient});
  for (params::ParamGroup* group : head_groups_) sum.open(*group);
  through_heads(gradient);
  saved.head_groups.clear();
  for (params::ParamGroup* group : head_groups_) sum.close(*group, /*done=*/group != &embedding_group_);

  gradient = layout.split.sum(std::move(gradient));
  Buffer residual_gradient = device.zeros(DType::kFp32, gradient.rows, gradient.cols);
  final_norm_.backward(saved.final_norm, gradient, residual_gradient);
  saved.final_norm = {};
  if (const Tensor& inputs = layout.per_layer_inputs; per_layer_)
    saved.layout.per_layer_gradients = device.zeros(inputs.dtype, inputs.rows, inputs.cols);
  for (size_t i = blocks_.size(); i-- > 0;) {
    const Block& block = blocks_[i];
    const params::Parameters::Unsharded current = std::exchange(next, nullptr);
    parameters.wait_for_params();
    if (i > 0) next = parameters.unshard(blocks_[i - 1].group());
    if (saved.offloaded) saved.offloaded->before_backward(saved.blocks, i);
    if (saved.keep == nn::Keep::kForFullRecompute) block.recompute(layout, saved.blocks[i]);
    sum.open(block.group());
    gradient = block.backward(std::move(saved.blocks[i]), layout, std::move(gradient), residual_gradient);
    sum.close(block.group());
  }
  if (per_layer_) {
    per_layer_->backward(saved.per_layer, saved.my_ids(), layout, std::move(saved.layout.per_layer_gradients),
                         residual_gradient, sum);
  }
  sum.open(embedding_group_);
  if (embedding_.is_trained()) embedding_.backward(saved.my_ids(), layout.split.gather(std::move(residual_gradient)));
  sum.close(embedding_group_);
}

nn::Flops Decoder::flops(const nn::TextLengths& text) const {
  nn::Flops sum = per_layer_ ? per_layer_->token_flops() * static_cast<double>(text.tokens()) : nn::Flops{};
  for (const Block& block : blocks_) sum = sum + block.flops(text);
  return sum;
}

nn::Flops Decoder::token_head_flops() const {
  const std::string& name = config_.tied_head ? config_.names.embedding : config_.names.head;
  return nn::flops_of(head_ ? config_.vocabulary * config_.hidden : 0, context_.tuning.role_of(name));
}

nn::Flops Decoder::scalar_head_flops() const {
  return nn::flops_of(scalar_head_ ? config_.hidden : 0, scalar_head_role());
}

std::vector<params::Parameters::Unsharded> Decoder::hold_ungathered_weights() const {
  if (context_.parameters.gathers_values()) return {};
  return context_.parameters.unshard_all();
}

Cache Decoder::new_cache(int64_t pages, int64_t sequences) const {
  Device& device = context_.device;
  Cache cache;
  int64_t state_width = 0;
  for (const Block& block : blocks_) {
    cache.keys_and_values.push_back(device.empty(device.compute_type(), pages * op::kPageTokens, block.cache_width()));
    state_width += block.state_width();
  }
  cache.states = device.empty(DType::kFp32, sequences, state_width);
  return cache;
}

}  // namespace preftune::model
