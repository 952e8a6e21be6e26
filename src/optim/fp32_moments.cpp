#include "optim/moments.h"
#include "params/staging.h"

namespace preftune::optim {
namespace {

class Fp32Moments final : public Moments {
 public:
  Fp32Moments(const params::Parameters& parameters, Device& device, Memory memory)
      : parameters_(parameters),
        device_(device),
        both_(device.zeros(DType::kFp32, 2, parameters.state_length(), memory)) {}

  void update(const op::AdamW& step, int64_t /*number*/) override {
    for (const params::OptimizerShard& stretch : parameters_.optimizer_shards()) {
      op::AdamW op = step;
      op.master = stretch.master;
      op.first_moment = of(Moment::kFirst, stretch);
      op.second_moment = of(Moment::kSecond, stretch);
      op.gradient = stretch.gradient;
      op.rounded = stretch.rounded;
      if (stretch.vectors) op.weight_decay = 0;
      device_.run(op);
    }
  }

  Copy copy_to(std::byte* host, const params::TensorShard& piece, Range rows) const override {
    const Tensor first = Tensor::dense(host, DType::kFp32, rows.size(), piece.box.cols.size());
    const Tensor second = Tensor::dense(host + first.bytes(), DType::kFp32, first.rows, first.cols);
    device_.backend().download(first, of(Moment::kFirst, piece).slice_rows(rows));
    device_.backend().download(second, of(Moment::kSecond, piece).slice_rows(rows));
    return [=](Moment moment, std::vector<float>& /*scratch*/) { return moment == Moment::kFirst ? first : second; };
  }

  int64_t stored_bytes(const params::TensorShard& piece, Range rows) const override {
    return 2 * rows.size() * piece.box.cols.size() * size_of(DType::kFp32);
  }

  void load(TensorSource& first, TensorSource& second) override {
    for (const params::TensorShard& piece : parameters_.tensor_shards()) {
      params::load_box(device_, of(Moment::kFirst, piece), first, piece.tensor, piece.box);
      params::load_box(device_, of(Moment::kSecond, piece), second, piece.tensor, piece.box);
    }
  }

 private:
  Tensor of(Moment moment, const params::OptimizerShard& stretch) const {
    return view_of(both_, {Range{0, 1}.shifted(moment == Moment::kFirst ? 0 : 1), stretch.extent}).flat();
  }
  Tensor of(Moment moment, const params::TensorShard& piece) const {
    return piece.in(of(moment, parameters_.optimizer_shards()[piece.shard]));
  }

  const params::Parameters& parameters_;
  Device& device_;
  Buffer both_;
};

}  // namespace

std::unique_ptr<Moments> make_fp32_moments(const params::Parameters& parameters, Device& device, Memory memory) {
  return std::make_unique<Fp32Moments>(parameters, device, memory);
}

}  // namespace preftune::optim
