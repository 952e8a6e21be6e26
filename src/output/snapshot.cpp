#include "output/snapshot.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "cpu/pages.h"
#include "output/saving.h"
#include "params/staging.h"

namespace preftune::output {
namespace {

constexpr int64_t kCacheLine = 64;

// Some rows of a piece, which become one dataset in each section.
struct RowBlock {
  const params::TensorShard* piece;
  Range rows;
};

std::vector<RowBlock> blocks_of(const TrainedTensors& trained, const parallel::Mesh& mesh) {
  std::vector<RowBlock> blocks;
  for (const params::TensorShard& piece : trained.parameters.tensor_shards()) {
    const Range mine = split(piece.box.rows.size(), mesh.replica.size(), mesh.replica.rank());
    if (!piece.owned || mine.empty() || piece.box.cols.empty()) continue;
    for (const Range rows : params::staging_runs(mine, piece.box.cols.size())) blocks.push_back({&piece, rows});
  }
  return blocks;
}

int64_t bytes_of_weights(const RowBlock& block) {
  return round_up(block.rows.size() * block.piece->box.cols.size() * size_of(DType::kFp32), kCacheLine);
}

int64_t bytes_of_block(const TrainedTensors& trained, const RowBlock& block) {
  if (trained.moments == nullptr) return bytes_of_weights(block);
  return bytes_of_weights(block) + round_up(trained.moments->stored_bytes(*block.piece, block.rows), kCacheLine);
}

class BlockCopy {
 public:
  BlockCopy(std::byte* host, const TrainedTensors& trained, Device& device, const RowBlock& block)
      : block_(block), weights_(Tensor::dense(host, DType::kFp32, block.rows.size(), block.piece->box.cols.size())) {
    if (trained.moments != nullptr)
      moments_ = trained.moments->copy_to(host + bytes_of_weights(block), *block.piece, block.rows);
    device.backend().download(weights_, master_of(trained.parameters, *block.piece).slice_rows(block.rows));
  }

  void write(checkpoint::ShardWriter& shard, std::vector<float>& scratch) const {
    const params::TensorShard& piece = *block_.piece;
    const Box box{block_.rows.shifted(piece.box.rows.begin), piece.box.cols};
    shard.write(section_of(piece.tensor), piece.tensor, box, weights_);
    if (!moments_) return;
    shard.write(kFirstMomentSection, piece.tensor, box, moments_(optim::Moment::kFirst, scratch));
    if (const Tensor second = moments_(optim::Moment::kSecond, scratch); !second.empty())
      shard.write(kSecondMomentSection, piece.tensor, box, second);
  }

 private:
  RowBlock block_;
  Tensor weights_;
  optim::Moments::Copy moments_;
};

}  // namespace

int64_t Snapshot::bytes_of(const TrainedTensors& trained, const parallel::Mesh& mesh) {
  int64_t bytes = 0;
  for (const RowBlock& block : blocks_of(trained, mesh)) bytes += bytes_of_block(trained, block);
  return bytes;
}

Snapshot::Snapshot(const TrainedTensors& trained, const runtime::ParallelContext& place)
    : trained_(trained), place_(place) {
  const int64_t bytes = bytes_of(trained, place.mesh);
  memory_.reset(static_cast<std::byte*>(cpu::map_pages(bytes)),
                [bytes](std::byte* memory) { cpu::unmap_pages(memory, bytes); });
  if (memory_ == nullptr) throw Error("the system refused {} for a snapshot.", format_bytes(bytes));
  std::memset(memory_.get(), 0, bytes);
}

std::function<void(checkpoint::ShardWriter&)> Snapshot::take() const {
  std::vector<BlockCopy> copies;
  std::byte* next = memory_.get();
  for (const RowBlock& block : blocks_of(trained_, place_.mesh)) {
    copies.emplace_back(next, trained_, place_.device, block);
    next += bytes_of_block(trained_, block);
  }
  // It shares the memory, for a writer that is stuck in the system when the job ends.
  return [copies = std::move(copies), memory = memory_](checkpoint::ShardWriter& shard) {
    std::vector<float> scratch;
    for (const BlockCopy& copy : copies) copy.write(shard, scratch);
  };
}

void stream_trained(checkpoint::ShardWriter& shard, const TrainedTensors& trained,
                    const runtime::ParallelContext& place) {
  std::vector<std::byte> host;
  std::vector<float> scratch;
  for (const RowBlock& block : blocks_of(trained, place.mesh)) {
    host.resize(std::max<size_t>(host.size(), bytes_of_block(trained, block)));
    BlockCopy(host.data(), trained, place.device, block).write(shard, scratch);
  }
}

}  // namespace preftune::output
