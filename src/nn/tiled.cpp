#include "nn/tiled.h"

#include <algorithm>

namespace preftune::nn {
namespace {

// Under sequence parallelism a tile has the same rows of every rank's share, so that the sum of its results over the
// tensor group leaves each rank with rows of its own.
class TokenTile {
 public:
  TokenTile(Device& device, const TokenLayout& whole, Range rows)
      : device_(device), parts_(whole.split.parts()), rows_(rows), layout_{.split = whole.split} {
    const Tensor& keys = whole.dropout_keys;
    keys_ = take(keys.reshaped(keys.size(), 1));
    layout_.dropout_keys = Buffer::borrow(keys_.flat());
    layout_.router_gradients = take(whole.router_gradients);
  }

  const TokenLayout& layout() const { return layout_; }

  // These two are for tensors with a row for every token.
  Buffer take(const Tensor& all) const {
    if (all.empty()) return {};
    if (parts_ == 1) return Buffer::borrow(all.slice_rows(rows_));
    Buffer tile = device_.empty(all.dtype, parts_ * rows_.size(), all.cols);
    device_.run(op::Copy{by_rank(tile), by_rank(all).slice_cols(rows_.scaled(all.cols))});
    return tile;
  }
  void put(Buffer& all, int64_t tokens, const Tensor& tile) const {
    if (all.empty()) all = device_.empty(tile.dtype, tokens, tile.cols);
    device_.run(op::Copy{by_rank(all).slice_cols(rows_.scaled(all.cols)), by_rank(tile)});
  }

  // For a result, which has this rank's rows.
  void put_result(Buffer& all, int64_t tokens, const Tensor& tile) const {
    if (all.empty()) all = device_.activations(tokens / parts_, tile.cols, tile.spare_cols);
    device_.run(op::Copy{all.slice_rows(rows_), tile});
  }

 private:
  Tensor by_rank(const Tensor& tensor) const { return tensor.reshaped(parts_, tensor.size() / parts_); }

  Device& device_;
  int parts_;
  Range rows_;  // Of each rank's share.
  Buffer keys_;
  TokenLayout layout_;
};

// The tiles are full but for the last, so that no shorter pass has a larger one.
template <class Body>
void for_token_tiles(Device& device, const TokenLayout& layout, int64_t tokens, const Body& body) {
  const int64_t rows = tokens / layout.split.parts();
  const int64_t step = std::max<int64_t>(1, layout.tile_tokens / layout.split.parts());
  for (int64_t first = 0; first < rows; first += step)
    body(TokenTile(device, layout, {first, std::min(rows, first + step)}));
}

}  // namespace

struct Tiled::Activations final : Saved {
  Buffer probabilities;
  Buffer top_k;
  op::Routing routes;  // A view of those two.

  void trim(Keep /*keep*/) override {}
  const op::Routing* routing() const override { return top_k.empty() ? nullptr : &routes; }
};

Buffer Tiled::forward(const Tensor& in, const TokenLayout& layout, const CacheAccess* cache,
                      std::unique_ptr<Saved>& saved) const {
  if (layout.tile_tokens == 0) return network_->forward(in, layout, cache, saved);
  auto& own = start_saving<Activations>(saved);
  Buffer out;
  for_token_tiles(device_, layout, in.rows, [&](const TokenTile& tile) {
    std::unique_ptr<Saved> of_tile;
    const Buffer result = network_->forward(tile.take(in), tile.layout(), nullptr, of_tile);
    of_tile->trim(Keep::kOutputOnly);
    tile.put_result(out, in.rows, result);
    if (const op::Routing* routing = of_tile->routing(); routing != nullptr && layout.needs_routing) {
      tile.put(own.probabilities, in.rows, routing->probabilities);
      tile.put(own.top_k, in.rows, routing->top_k);
    }
  });
  own.routes = {.probabilities = own.probabilities, .top_k = own.top_k};
  return out;
}

Buffer Tiled::backward(std::unique_ptr<Saved> saved, const TokenLayout& layout, const Tensor& in,
                       const Tensor& out_gradient) const {
  if (layout.tile_tokens == 0) return network_->backward(std::move(saved), layout, in, out_gradient);
  saved.reset();
  Buffer in_gradient;
  for_token_tiles(device_, layout, in.rows, [&](const TokenTile& tile) {
    const Buffer tile_in = tile.take(in);
    std::unique_ptr<Saved> of_tile;
    network_->recompute(tile_in, tile.layout(), of_tile);
    tile.put_result(in_gradient, in.rows,
                    network_->backward(std::move(of_tile), tile.layout(), tile_in, tile.take(out_gradient)));
  });
  return in_gradient;
}

}  // namespace preftune::nn
