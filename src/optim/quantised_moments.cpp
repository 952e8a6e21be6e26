// Moments of a byte each (tensor/moment_codes.h). Blocks and rounding noise are indexed in the global tensors, so the
// layout changes neither.
#include <algorithm>
#include <bit>
#include <utility>

#include "backend/moment_operations.h"
#include "base/error.h"
#include "base/random.h"
#include "optim/moments.h"
#include "optim/split_blocks.h"
#include "params/staging.h"

namespace preftune::optim {
namespace {

MomentBlocks blocks_of(const params::TensorShard& piece) {
  const int64_t cols = piece.tensor.cols();
  return {piece.box.rows.size(), piece.box.cols.size(), piece.box.rows.begin * cols + piece.box.cols.begin, cols};
}

// Whole rows that follow each other count as one long row, so that only the blocks at its two ends can be split.
BlockedRectangle rectangle_of(const params::TensorShard& piece) {
  MomentBlocks blocks = blocks_of(piece);
  if (blocks.cols == blocks.global_cols && blocks.cols == piece.stride) {
    blocks = {1, piece.box.size(), blocks.first_index, piece.box.size()};
  }
  return {blocks, RandomStream(0).fork(piece.tensor.name).bits(0), piece.tensor.rows() * piece.tensor.cols()};
}

// A piece that is not empty, and its state.
struct Part {
  const params::TensorShard* piece;
  BlockedRectangle rectangle;
  Tensor codes;
  Tensor scales;

  bool joined() const { return rectangle.blocks.rows != piece->box.rows.size(); }

  Tensor in(const Tensor& of_stretch) const {
    const Tensor view = piece->in(of_stretch);
    return joined() && !view.empty() ? view.flat() : view;
  }

  // The slot of an element of the piece.
  int64_t slot(int64_t row, int64_t col) const {
    const MomentBlocks box = blocks_of(*piece);
    const int64_t own_row = joined() ? 0 : row;
    return own_row * (scales.cols / 2) + box.index(row, col) / kMomentBlock - box.index(own_row) / kMomentBlock;
  }

  Range slots(Range rows) const { return {slot(rows.begin, 0), slot(rows.end - 1, piece->box.cols.size() - 1) + 1}; }
  Tensor scales_of(Range slots) const { return scales.flat().slice_cols(slots.scaled(2)); }

  // In the shape of the piece. Any 16-bit type serves, since transfers do not convert.
  Tensor codes_of(Range rows) const {
    const int64_t cols = piece->box.cols.size();
    return Tensor{codes.data, DType::kBf16, piece->box.rows.size(), cols, joined() ? cols : 2 * codes.stride}
        .slice_rows(rows);
  }

  // visit(row, columns) for each run of the piece's elements that lies in one row and one block.
  template <class Visit>
  void for_each_run(Range rows, const Visit& visit) const {
    const MomentBlocks box = blocks_of(*piece);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t slot = 0; !box.columns(row, slot).empty(); ++slot) visit(row, box.columns(row, slot));
    }
  }
};

// Some rows of a part, on the host.
struct Staged {
  Staged(const Part& part, Range rows)
      : rows(rows),
        slots(part.slots(rows)),
        cols(part.piece->box.cols.size()),
        codes(rows.size() * cols),
        scales(slots.size()) {}

  Tensor code_view() { return Tensor::dense(codes.data(), DType::kBf16, rows.size(), cols); }
  Tensor scale_view() { return Tensor::dense(scales.data(), DType::kFp32, 1, 2 * slots.size()); }
  int64_t place(int64_t row, int64_t col) const { return (row - rows.begin) * cols + col; }

  Range rows;
  Range slots;
  int64_t cols;
  std::vector<uint16_t> codes;
  std::vector<MomentBits> scales;
};

// The fp32 moments of every block that touches some rows of a part, whole, so that no rank need ask for a scale.
class WholeBlocks {
 public:
  WholeBlocks(const Part& part, Range rows, TensorSource& first, TensorSource& second)
      : global_cols_(part.piece->tensor.cols()), box_(around(part, rows)), first_(box_.size()), second_(box_.size()) {
    first.read(part.piece->tensor, box_, view_of(first_).reshaped(box_.rows.size(), box_.cols.size()));
    second.read(part.piece->tensor, box_, view_of(second_).reshaped(box_.rows.size(), box_.cols.size()));
  }

  // Where the element with this index in the global tensor is. The rest of its block lies beside it.
  int64_t place(int64_t index) const {
    return (index / global_cols_ - box_.rows.begin) * box_.cols.size() + index % global_cols_ - box_.cols.begin;
  }

  MomentBits at(int64_t place) const {
    return {std::bit_cast<uint32_t>(first_[place]), std::bit_cast<uint32_t>(second_[place]) & moment_codes::kMagnitude};
  }

  MomentBits scales(Range block) const {
    MomentBits largest;
    for (int64_t i = place(block.begin), end = i + block.size(); i < end; ++i) {
      largest = {std::max(largest.first, at(i).first & moment_codes::kMagnitude),
                 std::max(largest.second, at(i).second)};
    }
    return {moment_scale(largest.first), moment_scale(largest.second)};
  }

 private:
  static Box around(const Part& part, Range rows) {
    const Box& own = part.piece->box;
    if (part.rectangle.aligned() && !part.joined()) return {rows.shifted(own.rows.begin), own.cols};
    const MomentBlocks box = blocks_of(*part.piece);
    const int64_t begin = part.rectangle.extent_of(box.index(rows.begin) / kMomentBlock).begin;
    const int64_t end = part.rectangle.extent_of(box.index(rows.end - 1, box.cols - 1) / kMomentBlock).end;
    return {{begin / box.global_cols, ceil_div(end, box.global_cols)}, {0, box.global_cols}};
  }

  int64_t global_cols_;
  Box box_;
  std::vector<float> first_;
  std::vector<float> second_;
};

std::vector<BlockedRectangle> rectangles_of(const params::Parameters& parameters) {
  std::vector<BlockedRectangle> rectangles;
  for (const params::TensorShard& piece : parameters.tensor_shards()) {
    if (piece.box.size() > 0) rectangles.push_back(rectangle_of(piece));
  }
  return rectangles;
}

class QuantisedMoments final : public Moments {
 public:
  QuantisedMoments(const params::Parameters& parameters, const parallel::Mesh& mesh, Device& device, Memory memory)
      : parameters_(parameters), device_(device), splits_(rectangles_of(parameters), mesh.model_parallel, device) {
    // Each part's codes start where a warp's accesses are whole lines.
    constexpr int64_t kLineWords = 32;
    int64_t words = 0;
    int64_t floats = 0;
    for (const params::TensorShard& piece : parameters.tensor_shards()) {
      if (piece.box.size() == 0) continue;
      const BlockedRectangle rectangle = rectangle_of(piece);
      const MomentBlocks& blocks = rectangle.blocks;
      const Part& part = parts_.emplace_back(
          Part{&piece, rectangle, Tensor::dense(nullptr, DType::kInt32, blocks.rows, ceil_div(blocks.cols, 2)),
               Tensor::dense(nullptr, DType::kFp32, blocks.rows, 2 * blocks.slots_in_row())});
      words += round_up(part.codes.size(), kLineWords);
      floats += part.scales.size();
    }
    codes_ = device.zeros(DType::kInt32, 1, words, memory);
    scales_ = device.zeros(DType::kFp32, 1, floats, memory);
    words = floats = 0;
    for (Part& part : parts_) {
      part.codes.data = codes_.address(0, words);
      part.scales.data = scales_.address(0, floats);
      words += round_up(part.codes.size(), kLineWords);
      floats += part.scales.size();
    }
    for (int64_t i = 0; i < std::ssize(parts_); ++i) {
      if (i == 0 || !can_share_launch(i - 1, i)) batches_.push_back({i, i});
      ++batches_.back().end;
    }
  }

  void update(const op::AdamW& step, int64_t number) override {
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (!splits_.slots(i).empty()) device_.run(op::MomentScales{step_of(parts_[i], step), moments_of(i)});
    }
    splits_.agree();
    // The kernel hashes a seed plus the index in the batch. Each row's seed is offset so that the sum has the index in
    // that row's own tensor.
    std::vector<int32_t> seeds;
    seeds.reserve(parts_.size());
    for (const Range batch : batches_) {
      const MomentBlocks all = blocks_in(batch);
      for (int64_t i = batch.begin; i < batch.end; ++i) {
        const BlockedRectangle& own = parts_[i].rectangle;
        seeds.push_back(static_cast<int32_t>(RandomStream(own.tensor_key).bits(number) + own.blocks.first_index -
                                             all.index(i - batch.begin)));
      }
    }
    const Buffer row_seeds = device_.upload(view_of(seeds));
    for (const Range batch : batches_) {
      op::AdamW8 update{step_of(parts_[batch.begin], step), moments_of(batch.begin)};
      if (batch.size() == 1) {
        update.seed = static_cast<uint32_t>(seeds[batch.begin]);
      } else {
        update.moments.blocks = blocks_in(batch);
        update.row_seeds = row_seeds.slice_cols(batch);
        for (Tensor* row : {&update.step.master, &update.step.gradient, &update.step.rounded, &update.moments.codes,
                            &update.moments.scales}) {
          if (!row->empty()) *row = Tensor::dense(row->data, row->dtype, batch.size(), row->cols);
        }
      }
      device_.run(update);
    }
  }

  Copy copy_to(std::byte* host, const params::TensorShard& piece, Range rows) const override {
    const Part& part = part_of(piece);
    const Range slots = part.slots(rows);
    const Tensor scales = Tensor::dense(host, DType::kFp32, 1, 2 * slots.size());
    const Tensor codes = Tensor::dense(host + scales.bytes(), DType::kBf16, rows.size(), piece.box.cols.size());
    device_.backend().download(scales, part.scales_of(slots));
    device_.backend().download(codes, part.codes_of(rows));
    return [=, part = &part](Moment moment, std::vector<float>& scratch) {
      scratch.resize(codes.size());
      const Tensor values = view_of(scratch).reshaped(codes.rows, codes.cols);
      part->for_each_run(rows, [&](int64_t row, Range cols) {
        const MomentBits scale = scales.row<MomentBits>()[part->slot(row, cols.begin) - slots.begin];
        const auto* from = codes.row<uint16_t>(row - rows.begin);
        auto* to = values.row<float>(row - rows.begin);
        for (int64_t col = cols.begin; col < cols.end; ++col) {
          const MomentBits bits = decode_moments(from[col], scale);
          to[col] = std::bit_cast<float>(moment == Moment::kFirst ? bits.first : bits.second);
        }
      });
      return values;
    };
  }

  int64_t stored_bytes(const params::TensorShard& piece, Range rows) const override {
    return part_of(piece).scales_of(part_of(piece).slots(rows)).bytes() + part_of(piece).codes_of(rows).bytes();
  }

  void load(TensorSource& first, TensorSource& second) override {
    for (const Part& part : parts_) {
      const MomentBlocks box = blocks_of(*part.piece);
      for (const Range rows : params::staging_runs({0, box.rows}, box.global_cols)) {
        const WholeBlocks source(part, rows, first, second);
        Staged staged(part, rows);
        int64_t last_block = -1;
        MomentBits scales;
        part.for_each_run(rows, [&](int64_t row, Range cols) {
          const int64_t index = box.index(row, cols.begin);
          const int64_t block = index / kMomentBlock;
          if (std::exchange(last_block, block) != block) scales = source.scales(part.rectangle.extent_of(block));
          staged.scales[part.slot(row, cols.begin) - staged.slots.begin] = scales;
          const int64_t from = source.place(index);
          const int64_t to = staged.place(row, cols.begin);
          for (int64_t i = 0; i < cols.size(); ++i) {
            staged.codes[to + i] = encode_moments(source.at(from + i), scales, kRoundToNearest);
          }
        });
        device_.backend().upload(part.codes_of(rows), staged.code_view());
        device_.backend().upload(part.scales_of(staged.slots), staged.scale_view());
      }
    }
  }

 private:
  const Part& part_of(const params::TensorShard& piece) const {
    // The parts are in the order of the pieces, which lie in one array.
    const auto part = std::ranges::lower_bound(parts_, &piece, {}, &Part::piece);
    require(part != parts_.end() && part->piece == &piece, "a piece is one of the parameters' own");
    return *part;
  }

  // Whether two neighbouring parts can be two rows of one operation, as all the experts of a stack usually can. Each is
  // then one row of whole blocks, and their state lies end to end.
  bool can_share_launch(size_t first, size_t second) const {
    const auto is_plain = [&](size_t i) {
      return parts_[i].rectangle.blocks.rows == 1 && parts_[i].rectangle.aligned() && splits_.slots(i).empty();
    };
    const params::TensorShard& a = *parts_[first].piece;
    const params::TensorShard& b = *parts_[second].piece;
    return is_plain(first) && is_plain(second) && a.shard == b.shard && a.box.size() == b.box.size() &&
           a.offset + a.box.size() == b.offset;
  }

  MomentBlocks blocks_in(Range batch) const {
    const MomentBlocks& first = parts_[batch.begin].rectangle.blocks;
    return batch.size() == 1 ? first : MomentBlocks{batch.size(), first.cols, 0, first.cols};
  }

  op::AdamW step_of(const Part& part, op::AdamW step) const {
    const params::OptimizerShard& stretch = parameters_.optimizer_shards()[part.piece->shard];
    step.master = part.in(stretch.master);
    step.gradient = part.in(stretch.gradient);
    step.rounded = part.in(stretch.rounded);
    if (stretch.vectors) step.weight_decay = 0;
    return step;
  }

  op::QuantisedMoments moments_of(size_t i) const {
    return {parts_[i].rectangle.blocks, parts_[i].codes, parts_[i].scales, splits_.slots(i), splits_.scales(i)};
  }

  const params::Parameters& parameters_;
  Device& device_;
  SplitBlocks splits_;
  std::vector<Part> parts_;
  std::vector<Range> batches_;  // Runs of the parts that one launch updates.
  Buffer codes_;
  Buffer scales_;
};

}  // namespace

std::unique_ptr<Moments> make_quantised_moments(const params::Parameters& parameters, const parallel::Mesh& mesh,
                                                Device& device, Memory memory) {
  return std::make_unique<QuantisedMoments>(parameters, mesh, device, memory);
}

}  // namespace preftune::optim
