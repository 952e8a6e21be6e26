#include "model/decoder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <utility>

#include "backend/shape_backend.h"
#include "base/error.h"

namespace preftune {
namespace {

std::vector<Block> make_blocks(const LayerContext& context, const ModelConfig& config) {
  std::vector<Block> blocks;
  blocks.reserve(config.layers);
  for (int layer = 0; layer < config.layers; ++layer) blocks.emplace_back(context, config, layer);
  return blocks;
}

// Rounded to the compute type, as transformers rounds it to the weights'.
float embedding_scale(const ModelConfig& config, DType dtype) {
  const float scale = config.scales_embedding ? std::sqrt(static_cast<float>(config.hidden)) : 1;
  if (dtype == DType::kFp32) return scale;
  return dtype == DType::kBf16 ? bf16_to_float(float_to_bf16(scale)) : fp16_to_float(float_to_fp16(scale));
}

std::vector<int32_t> cache_slots(const PackedTokens& tokens) {
  std::vector<int32_t> slots(tokens.ids.size());
  for (const op::Segment& segment : tokens.segments) {
    const int32_t first = segment.key_begin + segment.key_count - segment.query_count;
    for (int32_t i = 0; i < segment.query_count; ++i) slots[segment.query_begin + i] = first + i;
  }
  return slots;
}

}  // namespace

Decoder::Decoder(const LayerContext& context, const ModelConfig& config)
    : context_(context),
      config_(config),
      embedding_unit_(context.parameters.begin_unit()),
      embedding_(context, {context, config.names.embedding, config.vocabulary, config.hidden}, config.padding_token,
                 embedding_scale(config, context.device.compute_type())),
      blocks_(make_blocks(context, config)),
      head_units_{&context.parameters.begin_unit()},
      final_norm_(context, config.names.final_norm, config.hidden, config.norm) {
  if (config.has_token_head) {
    if (config.tied_head) head_units_.push_back(&embedding_unit_);
    head_.emplace(context,
                  config.tied_head ? embedding_.table()
                                   : VocabularyTable(context, config.names.head, config.vocabulary, config.hidden),
                  config.names.head, config.head);
  }
  if (const std::string& name = config.scalar_head; !name.empty()) {
    scalar_head_.emplace(context, name, config.hidden, config.scalar_head_bias,
                         name == kValueHead ? context.tuning.adapter_role() : context.tuning.role_of(name));
  }
}

void Decoder::reserve_positions(int64_t positions) {
  if (positions <= rotary_table_.rows) return;
  Device& device = context_.device;
  rotary_table_ = device.empty(DType::kFp32, positions, config_.rotary.width);
  if (has_values(device.backend()))
    device.backend().upload(rotary_table_.flat(), view_of(rotary_table(config_.rotary, positions)));
}

Decoder::Record Decoder::begin_record(PackedTokens tokens, Keep keep, bool cached) {
  Device& device = context_.device;
  // A decode step has too few tokens to divide.
  const TokenSplit split(device, context_.tensor, context_.sequence_parallel && !cached);
  const int64_t count = std::ssize(tokens.ids);
  for (int64_t i = count; i < round_up(count, split.parts()); ++i) tokens.append(Tokens{0});
  if (!tokens.dropout_keys.empty()) tokens.dropout_keys.resize(tokens.ids.size());
  if (const auto last = static_cast<uint64_t>(std::ranges::max(tokens.positions));
      std::cmp_greater_equal(last, rotary_table_.rows)) {
    reserve_positions(static_cast<int64_t>(std::bit_ceil(last + 1)));
  }
  const std::span<const int32_t> segment_fields(&tokens.segments.front().query_begin,
                                                tokens.segments.size() * sizeof(op::Segment) / sizeof(int32_t));
  TokenLayout layout{split,
                     tokens.segments,
                     device.upload(view_of(segment_fields)),
                     device.upload(view_of(tokens.positions)),
                     rotary_table_,
                     device.upload(view_of(tokens.dropout_keys))};
  return {.tokens = std::move(tokens), .layout = std::move(layout), .keep = keep};
}

// Under ZeRO stage 3, each unit's values arrive while the one before it computes.
Decoder::Record Decoder::forward(const PackedTokens& tokens, Keep keep, const KeyValueCache* cache) {
  Parameters& parameters = context_.parameters;
  Record record = begin_record(tokens, keep, cache != nullptr);
  const TokenLayout& layout = record.layout;
  std::optional<RowScatter> to_slots;
  if (cache != nullptr) to_slots.emplace(context_.device, cache_slots(tokens));

  Parameters::Hold current = parameters.hold(embedding_unit_);
  parameters.await_values();
  Parameters::Hold next = parameters.hold(blocks_.front().unit());
  Stream stream{layout.split.sum(embedding_.forward(record.tokens.ids))};
  record.blocks.resize(blocks_.size());
  for (size_t i = 0; i < blocks_.size(); ++i) {
    current = std::exchange(next, nullptr);
    parameters.await_values();
    if (i + 1 < blocks_.size()) {
      next = parameters.hold(blocks_[i + 1].unit());
    } else {
      for (Unit* unit : head_units_) record.head_units.push_back(parameters.hold(*unit));
    }
    const CacheAccess access = cache == nullptr ? CacheAccess{} : CacheAccess{(*cache)[i], &*to_slots};
    stream =
        blocks_[i].forward(std::move(stream), layout, cache == nullptr ? nullptr : &access, keep, record.blocks[i]);
  }
  current.reset();
  parameters.await_values();
  record.final_norm = final_norm_.forward(stream.residual, stream.branch);
  record.output = layout.split.gather(std::move(record.final_norm.out));
  if (keep == Keep::kOutputOnly) record.final_norm = {};
  return record;
}

void Decoder::backward(Record record, const std::function<void(const Tensor&)>& through_heads, GradientSum& sum) const {
  require(record.keep != Keep::kOutputOnly, "the forward pass kept its records");
  Device& device = context_.device;
  Parameters& parameters = context_.parameters;
  const TokenLayout& layout = record.layout;

  Parameters::Hold next = parameters.hold(blocks_.back().unit());
  Buffer gradient = std::move(record.output);  // The heads have kept the rows that they need.
  device.run(op::Zero{gradient});
  for (Unit* unit : head_units_) sum.open(*unit);
  through_heads(gradient);
  record.head_units.clear();
  for (Unit* unit : head_units_) sum.close(*unit, /*done=*/unit != &embedding_unit_);

  gradient = layout.split.sum(std::move(gradient));
  Buffer residual_gradient = device.zeros(DType::kFp32, gradient.rows, gradient.cols);
  final_norm_.backward(record.final_norm, gradient, residual_gradient);
  record.final_norm = {};
  for (size_t i = blocks_.size(); i-- > 0;) {
    const Block& block = blocks_[i];
    const Parameters::Hold current = std::exchange(next, nullptr);
    parameters.await_values();
    if (i > 0) next = parameters.hold(blocks_[i - 1].unit());
    if (record.keep == Keep::kBlockInputs) block.recompute(layout, record.blocks[i]);
    record.blocks[i].experts.probability_gradients = record.probability_gradients;
    sum.open(block.unit());
    gradient = block.backward(std::move(record.blocks[i]), layout, std::move(gradient), residual_gradient);
    sum.close(block.unit());
  }
  sum.open(embedding_unit_);
  if (embedding_.is_trained())
    embedding_.backward(record.tokens.ids, layout.split.gather(std::move(residual_gradient)));
  sum.close(embedding_unit_);
}

KeyValueCache Decoder::new_cache(int64_t slots) const {
  Device& device = context_.device;
  KeyValueCache cache;
  for (const Block& block : blocks_) cache.push_back(device.zeros(device.compute_type(), slots, block.cache_width()));
  return cache;
}

}  // namespace preftune
