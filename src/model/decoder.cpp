#include "model/decoder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <utility>

#include "base/error.h"

namespace preftune {
namespace {

// Enough targets that a chunk's products outweigh their traffic to the head's gradient.
constexpr int64_t kHeadChunk = 2048;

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
    : device_(context.device),
      config_(config),
      embedding_(context, {context, config.names.embedding, config.vocabulary, config.hidden}, config.padding_token,
                 embedding_scale(config, device_.compute_type())),
      blocks_(make_blocks(context, config)),
      final_norm_(context, config.names.final_norm, config.hidden, config.norm),
      head_(context,
            config.tied_head ? embedding_.table()
                             : VocabularyTable(context, config.names.head, config.vocabulary, config.hidden),
            config.names.head, config.head, kHeadChunk) {}

TokenLayout Decoder::lay_out(const PackedTokens& tokens) {
  const auto needed = static_cast<uint64_t>(std::ranges::max(tokens.positions)) + 1;
  if (std::cmp_greater(needed, rotary_table_.rows)) {
    const auto positions = static_cast<int64_t>(std::bit_ceil(needed));
    const std::vector<float> table = rotary_table(config_.rotary, positions);
    rotary_table_ = device_.upload(view_of(table).reshaped(positions, config_.rotary.width));
  }
  const std::span<const int32_t> segment_fields(&tokens.segments.front().query_begin,
                                                tokens.segments.size() * sizeof(op::Segment) / sizeof(int32_t));
  return {tokens.segments,
          device_.upload(view_of(segment_fields)),
          device_.upload(view_of(tokens.positions)),
          rotary_table_,
          tokens.dropout_keys,
          device_.upload(view_of(tokens.dropout_keys))};
}

Decoder::Record Decoder::forward(const PackedTokens& tokens, Keep keep, const KeyValueCache* cache) {
  Record record{.layout = lay_out(tokens)};
  std::optional<RowScatter> to_slots;
  if (cache != nullptr) to_slots.emplace(device_, cache_slots(tokens));

  const Buffer embedded = embedding_.forward(tokens.ids);
  Tensor residual = embedded;
  Buffer branch;
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const CacheAccess access = cache == nullptr ? CacheAccess{} : CacheAccess{(*cache)[i], &*to_slots};
    Block::Record block;
    branch = blocks_[i].forward(residual, branch, record.layout, cache == nullptr ? nullptr : &access, block);
    residual = block.residual();
    if (config_.experts.count > 0) record.routings.push_back(block.experts.routing);
    if (keep == Keep::kOutputOnly) record.blocks.clear();
    record.blocks.push_back(std::move(block));
  }
  record.final_norm = final_norm_.forward(residual, branch);
  if (keep == Keep::kOutputOnly) record.blocks.clear();
  return record;
}

void Decoder::backward(Record record, const PackedTokens& tokens, Buffer hidden_gradient, GradientSum* sum) const {
  require(record.blocks.size() == blocks_.size(), "the forward pass kept its records");
  Buffer gradient = std::move(hidden_gradient);
  const Buffer residual_gradient = device_.zeros(DType::kFp32, gradient.rows, gradient.cols);
  final_norm_.backward(record.final_norm, gradient, residual_gradient);
  if (sum != nullptr) sum->ready_from(final_norm_.weight());
  for (size_t i = blocks_.size(); i-- > 0;) {
    record.blocks[i].experts.probability_gradients = record.probability_gradients;
    gradient = blocks_[i].backward(std::move(record.blocks[i]), record.layout, std::move(gradient), residual_gradient);
    if (sum != nullptr) sum->ready_from(blocks_[i].first_parameter());
  }
  embedding_.backward(tokens.ids, residual_gradient);
}

KeyValueCache Decoder::new_cache(int64_t slots) const {
  KeyValueCache cache;
  for (const Block& block : blocks_) cache.push_back(device_.zeros(device_.compute_type(), slots, block.cache_width()));
  return cache;
}

double training_flops(const ModelConfig& config, const Row& row, bool score_prompt, bool frozen) {
  const int64_t prompt = std::ssize(row.prompt);
  int64_t targets = score_prompt ? prompt - 1 : 0;
  for (const Tokens& answer : row.answers) targets += std::ssize(answer);
  int64_t visible_pairs = 0;
  for (const int window : config.windows) {
    const auto in_text_of = [&](int64_t length) {
      const int64_t widest = window > 0 ? std::min<int64_t>(window, length) : length;
      return widest * (widest + 1) / 2 + (length - widest) * widest;
    };
    visible_pairs += in_text_of(prompt);
    for (const Tokens& answer : row.answers)
      visible_pairs += in_text_of(prompt + std::ssize(answer)) - in_text_of(prompt);
  }
  const int64_t query_width = int64_t{config.attention.heads} * config.attention.head_size;
  const int64_t key_width = int64_t{config.attention.kv_heads} * config.attention.head_size;
  const int64_t mlp_width = (config.mlp.gate.empty() ? 2 : 3) * config.mlp.inner * std::max(config.experts.picks, 1);
  const int64_t with_weights =
      config.hidden *
      (config.layers * (2 * query_width + 2 * key_width + mlp_width) * row.tokens() + config.vocabulary * targets);
  return (frozen ? 4.0 : 6.0) * static_cast<double>(with_weights) +
         12.0 * static_cast<double>(query_width * visible_pairs);
}

}  // namespace preftune
