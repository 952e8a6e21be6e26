#include "train/snapshot.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "cpu/pages.h"
#include "params/staging.h"
#include "train/saving.h"

namespace preftune::train {
namespace {

constexpr int64_t kCacheLine = 64;

// Some rows of a piece, which become one dataset in each section.
struct Run {
  const params::TensorShard* piece;
  Range rows;
};

std::vector<Run> runs_of(const Learner& learner, const parallel::Mesh& mesh) {
  std::vector<Run> runs;
  for (const params::TensorShard& piece : learner.model.parameters.tensor_shards()) {
    const Range mine = split(piece.box.rows.size(), mesh.replica.size(), mesh.replica.rank());
    if (!piece.owned || mine.empty() || piece.box.cols.empty()) continue;
    for (const Range rows : params::staging_runs(mine, piece.box.cols.size())) runs.push_back({&piece, rows});
  }
  return runs;
}

int64_t bytes_of_weights(const Run& run) {
  return round_up(run.rows.size() * run.piece->box.cols.size() * size_of(DType::kFp32), kCacheLine);
}

int64_t bytes_of_run(const Learner& learner, const Run& run) {
  return bytes_of_weights(run) + round_up(learner.optimizer.moments().stored_bytes(*run.piece, run.rows), kCacheLine);
}

class RunCopy {
 public:
  RunCopy(std::byte* host, const Learner& learner, Device& device, const Run& run)
      : run_(run),
        weights_(Tensor::dense(host, DType::kFp32, run.rows.size(), run.piece->box.cols.size())),
        moments_(learner.optimizer.moments().copy_to(host + bytes_of_weights(run), *run.piece, run.rows)) {
    device.backend().download(weights_, master_of(learner.model.parameters, *run.piece).slice_rows(run.rows));
  }

  void write(checkpoint::ShardWriter& shard, std::vector<float>& scratch) const {
    const params::TensorShard& piece = *run_.piece;
    const Box box{run_.rows.shifted(piece.box.rows.begin), piece.box.cols};
    shard.write(section_of(piece.tensor), piece.tensor, box, weights_);
    shard.write(kFirstMomentSection, piece.tensor, box, moments_(optim::Moment::kFirst, scratch));
    shard.write(kSecondMomentSection, piece.tensor, box, moments_(optim::Moment::kSecond, scratch));
  }

 private:
  Run run_;
  Tensor weights_;
  optim::Moments::Copy moments_;
};

}  // namespace

int64_t Snapshot::bytes_of(const Learner& learner, const parallel::Mesh& mesh) {
  int64_t bytes = 0;
  for (const Run& run : runs_of(learner, mesh)) bytes += bytes_of_run(learner, run);
  return bytes;
}

Snapshot::Snapshot(const Learner& learner, const runtime::ParallelContext& place) : learner_(learner), place_(place) {
  const int64_t bytes = bytes_of(learner, place.mesh);
  memory_.reset(static_cast<std::byte*>(cpu::map_pages(bytes)),
                [bytes](std::byte* memory) { cpu::unmap_pages(memory, bytes); });
  if (memory_ == nullptr) throw Error("the system refused {} for a snapshot.", format_bytes(bytes));
  std::memset(memory_.get(), 0, bytes);
}

std::function<void(checkpoint::ShardWriter&)> Snapshot::take() const {
  std::vector<RunCopy> copies;
  std::byte* next = memory_.get();
  for (const Run& run : runs_of(learner_, place_.mesh)) {
    copies.emplace_back(next, learner_, place_.device, run);
    next += bytes_of_run(learner_, run);
  }
  // It shares the memory, for a writer that is stuck in the system when the job ends.
  return [copies = std::move(copies), memory = memory_](checkpoint::ShardWriter& shard) {
    std::vector<float> scratch;
    for (const RunCopy& copy : copies) copy.write(shard, scratch);
  };
}

void stream_learner(checkpoint::ShardWriter& shard, const Learner& learner, const runtime::ParallelContext& place) {
  std::vector<std::byte> host;
  std::vector<float> scratch;
  for (const Run& run : runs_of(learner, place.mesh)) {
    host.resize(std::max<size_t>(host.size(), bytes_of_run(learner, run)));
    RunCopy(host.data(), learner, place.device, run).write(shard, scratch);
  }
}

}  // namespace preftune::train
