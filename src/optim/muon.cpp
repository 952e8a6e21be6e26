#include "optim/muon.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/deal.h"
#include "optim/newton_schulz.h"
#include "params/staging.h"

namespace preftune::optim {
namespace {

// Matrices are put together and dealt to the ranks in batches of so many values, or alone if they are larger.
constexpr int64_t kBatchValues = int64_t{1} << 28;
// A matmul is fastest where its matrices start at such a multiple.
constexpr int64_t kAlignedValues = 128;

struct HiddenMatrix {
  TensorInfo tensor;
  std::vector<const params::TensorShard*> pieces;  // This rank's.
  int64_t offset = 0;                              // In its batch.
  bool is_mine = false;                            // This rank orthogonalises it.

  Tensor in(const Tensor& batch) const {
    return Tensor::dense(batch.address(0, offset), batch.dtype, tensor.rows(), tensor.cols());
  }
  double cost() const {
    return static_cast<double>(tensor.rows() * tensor.cols()) *
           static_cast<double>(std::min(tensor.rows(), tensor.cols()));
  }
};

struct MatrixBatch {
  std::vector<HiddenMatrix> matrices;
  int64_t values = 0;
};

void deal_matrices(MatrixBatch& batch, const parallel::Mesh& mesh) {
  const int rank = mesh.replica.rank() * mesh.model_parallel.size() + mesh.model_parallel.rank();
  const std::vector<int> owners =
      deal(batch.matrices, mesh.replica.size() * mesh.model_parallel.size(), &HiddenMatrix::cost);
  for (size_t i = 0; i < owners.size(); ++i) batch.matrices[i].is_mine = owners[i] == rank;
}

class Muon final : public Moments {
 public:
  Muon(const params::Parameters& parameters, const parallel::Mesh& mesh, Device& device, double momentum,
       const std::vector<std::string>& outer_modules)
      : parameters_(parameters),
        mesh_(mesh),
        device_(device),
        momentum_(static_cast<float>(momentum)),
        first_(device.zeros(DType::kFp32, 1, parameters.state_length())) {
    const auto is_hidden = [&](const TensorInfo& tensor) {
      return tensor.shape.size() == 2 && std::ranges::none_of(outer_modules, [&](const std::string& module) {
               return tensor.name.starts_with(module + ".");
             });
    };
    std::map<std::string, std::vector<const params::TensorShard*>> pieces;
    int64_t second_values = 0;
    for (const params::TensorShard& piece : parameters.tensor_shards()) {
      if (is_hidden(piece.tensor)) {
        pieces[piece.tensor.name].push_back(&piece);
      } else {
        second_offsets_[&piece] = second_values;
        second_values += round_up(piece.box.size(), kAlignedValues);
      }
    }
    second_ = device.zeros(DType::kFp32, 1, second_values);
    for (const TensorInfo& tensor : parameters.global_tensors(params::Role::kTrained)) {
      if (!is_hidden(tensor)) continue;
      const int64_t values = round_up(tensor.rows() * tensor.cols(), kAlignedValues);
      if (batches_.empty() || batches_.back().values + values > kBatchValues) batches_.emplace_back();
      MatrixBatch& batch = batches_.back();
      batch.matrices.push_back({tensor, pieces[tensor.name], batch.values});
      batch.values += values;
    }
    for (MatrixBatch& batch : batches_) deal_matrices(batch, mesh);
  }

  void update(const op::AdamW& step, int64_t /*number*/) override {
    for (const auto& [piece, offset] : second_offsets_) update_by_adamw(*piece, step);
    for (const MatrixBatch& batch : batches_) update_hidden(batch, step);
    for (const params::OptimizerShard& stretch : parameters_.optimizer_shards()) {
      if (!stretch.rounded.empty()) device_.run(op::Copy{stretch.rounded, stretch.master});
      device_.run(op::Zero{stretch.gradient});
    }
  }

  Copy copy_to(std::byte* host, const params::TensorShard& piece, Range rows) const override {
    const Tensor first = Tensor::dense(host, DType::kFp32, rows.size(), piece.box.cols.size());
    device_.backend().download(first, first_of(piece).slice_rows(rows));
    Tensor second;
    if (second_offsets_.contains(&piece)) {
      second = Tensor::dense(host + first.bytes(), DType::kFp32, first.rows, first.cols);
      device_.backend().download(second, second_of(piece).slice_rows(rows));
    }
    return [=](Moment moment, std::vector<float>& /*scratch*/) { return moment == Moment::kFirst ? first : second; };
  }

  int64_t stored_bytes(const params::TensorShard& piece, Range rows) const override {
    return (second_offsets_.contains(&piece) ? 2 : 1) * rows.size() * piece.box.cols.size() * size_of(DType::kFp32);
  }

  void load(TensorSource& first, TensorSource& second) override {
    for (const params::TensorShard& piece : parameters_.tensor_shards()) {
      params::load_box(device_, first_of(piece), first, piece.tensor, piece.box);
      if (second_offsets_.contains(&piece))
        params::load_box(device_, second_of(piece), second, piece.tensor, piece.box);
    }
  }

 private:
  const params::OptimizerShard& stretch_of(const params::TensorShard& piece) const {
    return parameters_.optimizer_shards()[piece.shard];
  }
  Tensor first_of(const params::TensorShard& piece) const {
    return piece.in(first_.slice_cols(stretch_of(piece).extent));
  }
  Tensor second_of(const params::TensorShard& piece) const {
    return Tensor::dense(second_.address(0, second_offsets_.at(&piece)), DType::kFp32, piece.box.rows.size(),
                         piece.box.cols.size());
  }

  void update_by_adamw(const params::TensorShard& piece, op::AdamW step) const {
    const params::OptimizerShard& stretch = stretch_of(piece);
    step.master = piece.in(stretch.master).flat();
    step.first_moment = first_of(piece).flat();
    step.second_moment = second_of(piece).flat();
    step.gradient = piece.in(stretch.gradient).flat();
    if (stretch.vectors) step.weight_decay = 0;
    device_.run(step);
  }

  // Every value of the sums over ranks has one term that is not zero, so they are exact.
  void update_hidden(const MatrixBatch& batch, const op::AdamW& step) const {
    // fp16 cannot hold a gradient's small values.
    const DType dtype = device_.compute_type() == DType::kBf16 ? DType::kBf16 : DType::kFp32;
    const Buffer all = device_.zeros(dtype, 1, batch.values);
    for (const HiddenMatrix& matrix : batch.matrices) {
      for (const params::TensorShard* piece : matrix.pieces) {
        const Tensor direction = advance_momentum(*piece, step.gradient_scale);
        if (piece->owned) device_.run(op::Copy{view_of(matrix.in(all), piece->box), direction});
      }
    }
    for (const parallel::Axis* axis : {&mesh_.tensor, &mesh_.shard}) axis->device().all_reduce(all);
    orthogonalise_mine(batch, all);
    for (const parallel::Axis* axis : {&mesh_.tensor, &mesh_.shard, &mesh_.replica}) axis->device().all_reduce(all);

    for (const HiddenMatrix& matrix : batch.matrices) {
      const auto longer = static_cast<float>(std::max(matrix.tensor.rows(), matrix.tensor.cols()));
      for (const params::TensorShard* piece : matrix.pieces) {
        const Tensor master = piece->in(stretch_of(*piece).master);
        const Tensor wide = piece->in(stretch_of(*piece).gradient);
        device_.run(op::Copy{wide, view_of(matrix.in(all), piece->box)});
        if (step.weight_decay > 0) device_.run(op::Scale{master, master, 1 - step.rate * step.weight_decay});
        device_.run(op::Scale{master, wide, -step.rate * 0.2F * std::sqrt(longer), /*accumulate=*/true});
      }
    }
  }

  // Returns Nesterov's direction, which has overwritten the gradient.
  Tensor advance_momentum(const params::TensorShard& piece, float gradient_scale) const {
    const Tensor gradient = piece.in(stretch_of(piece).gradient);
    const Tensor buffer = first_of(piece);
    device_.run(op::Scale{gradient, gradient, gradient_scale * (1 - momentum_)});
    device_.run(op::Scale{buffer, buffer, momentum_});
    device_.run(op::Scale{buffer, gradient, 1, /*accumulate=*/true});
    device_.run(op::Scale{gradient, buffer, momentum_, /*accumulate=*/true});
    return gradient;
  }

  // And zeroes the others.
  void orthogonalise_mine(const MatrixBatch& batch, const Tensor& all) const {
    std::vector<Tensor> mine;
    int64_t rows = 0;
    for (const HiddenMatrix& matrix : batch.matrices) {
      if (matrix.is_mine) {
        rows += mine.emplace_back(matrix.in(all)).rows;
      } else {
        device_.run(op::Zero{matrix.in(all)});
      }
    }
    const Buffer squares = device_.empty(DType::kFp32, 1, rows);
    for (Range place; const Tensor& matrix : mine) {
      place = {place.end, place.end + matrix.rows};
      device_.run(op::RowDots{squares.slice_cols(place), matrix, matrix});
    }
    const std::vector<float> of_rows = device_.download(squares);
    for (const float* next = of_rows.data(); const Tensor& matrix : mine) {
      orthogonalise(device_, matrix, std::sqrt(std::accumulate(next, next + matrix.rows, 0.0)));
      next += matrix.rows;
    }
  }

  const params::Parameters& parameters_;
  const parallel::Mesh& mesh_;
  Device& device_;
  float momentum_;
  Buffer first_;
  Buffer second_;
  std::map<const params::TensorShard*, int64_t> second_offsets_;  // Of the pieces that AdamW updates.
  std::vector<MatrixBatch> batches_;
};

}  // namespace

std::unique_ptr<Moments> make_muon(const params::Parameters& parameters, const parallel::Mesh& mesh, Device& device,
                                   double momentum, const std::vector<std::string>& outer_modules) {
  return std::make_unique<Muon>(parameters, mesh, device, momentum, outer_modules);
}

}  // namespace preftune::optim
