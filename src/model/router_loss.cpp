#include "model/router_loss.h"

#include <algorithm>

namespace preftune::model {

Buffer add_router_loss(Device& device, Decoder::Saved& saved, double weight) {
  const int64_t tokens = std::ssize(saved.tokens.ids);
  const Range mine = saved.mine;
  std::vector<const op::Routing*> routings;
  for (const Block::Saved& block : saved.blocks) {
    for (const Block::SavedBranch& branch : block) {
      if (const op::Routing* routing = branch.sublayer->routing()) routings.push_back(routing);
    }
  }
  const int64_t experts = routings.at(0)->probabilities.cols;
  // Each token's row, and its share of all that row's tokens in all layers. Padding has neither.
  std::vector<int32_t> row_of(tokens, -1);
  std::vector<float> share_of(tokens);
  std::vector<int32_t> offsets{0};
  std::vector<int64_t> row_tokens;
  for (const op::Segment& segment : saved.layout.segments) {
    if (segment.prefix_count == 0 && segment.followers == 0) break;
    if (segment.prefix_count == 0) {
      row_tokens.push_back(0);
      offsets.push_back(0);
    }
    const int times = std::max(segment.followers, 1);
    row_tokens.back() += std::ssize(routings) * times * segment.query_count;
    offsets.back() = segment.query_begin + segment.query_count;
    std::fill_n(row_of.begin() + segment.query_begin, segment.query_count, row_tokens.size() - 1);
    std::fill_n(share_of.begin() + segment.query_begin, segment.query_count, times);
  }
  for (int32_t token = 0; token < offsets.back(); ++token)
    share_of[token] /= static_cast<float>(row_tokens[row_of[token]]);

  // A row has two tokens or more. With room for that many, no size depends on the number of rows.
  const int64_t rows = std::ssize(row_tokens);
  for (int32_t& offset : offsets)
    offset = static_cast<int32_t>(std::clamp<int64_t>(offset - mine.begin, 0, mine.size()));
  offsets.resize(tokens / 2 + 1);
  saved.layout.router_gradients =
      device.empty(DType::kFp32, saved.keep == nn::Keep::kOutputOnly ? 0 : mine.size(), experts);
  Buffer loss = device.empty(DType::kFp32, 1, 1);
  const Buffer sums = device.zeros(DType::kFp32, tokens, experts);
  const Tensor picked = sums.slice_rows({0, rows});
  const Tensor probability = sums.slice_rows({rows, 2 * rows});
  const Buffer row_offsets = device.upload(view_of(offsets));
  const Buffer shares = device.upload(view_of(share_of).slice_cols(mine));
  for (const op::Routing* routing : routings)
    device.run(op::RouterUsage{picked, probability, row_offsets.slice_cols({0, rows + 1}), shares, *routing});
  saved.layout.context.all_reduce(sums.slice_rows({0, 2 * rows}));
  device.run(op::RowDots{loss, picked.flat(), probability.flat()});
  device.run(op::Scale{loss, loss, static_cast<float>(experts)});

  // The loss is linear in the probabilities, with the same slopes in every layer.
  const Tensor& slopes = saved.layout.router_gradients;
  if (slopes.empty()) return loss;
  device.run(op::GatherRows{slopes, picked, device.upload(view_of(row_of).slice_cols(mine)),
                            static_cast<float>(weight * static_cast<double>(experts))});
  device.run(op::Scale{.out = slopes, .in = slopes, .row_scales = shares});
  return loss;
}

}  // namespace preftune::model
