// The divergence of a student from its teacher over a share of the vocabulary, and its gradient.
#include <cmath>

#include "backend/divergence_operations.h"
#include "cuda/counted_logit.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/kernels.h"
#include "cuda/reduce.cuh"

namespace preftune::cuda {
namespace {

struct Logprobs {
  explicit Logprobs(const op::Distribution& of)
      : logits(of.logits), log_sum_exp(of.log_sum_exp), counting(of.soft_cap, of.scale) {}

  // Returns the derivative of each with respect to its raw logit, at a fixed log-sum-exp.
  template <int N>
  __device__ Pack<N> read(Pack<N>& values, int64_t row, int64_t col) const {
    values = load<N>(logits.at(row, col));
    const Pack<N> slopes = counting.apply(values);
    const float normaliser = log_sum_exp.data[row];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] -= normaliser;
    return slopes;
  }

  Matrix<float> logits;
  Matrix<float> log_sum_exp;
  Counting counting;
};

struct Mixture {
  explicit Mixture(float beta) : beta(beta), log_student_share(std::log1p(-beta)), log_teacher_share(std::log(beta)) {}

  // log(p / m), given log(q / p).
  __device__ float log_ratio(float gap) const {
    if (beta == 0) return 0;
    if (beta == 1) return -gap;
    const float teacher = log_teacher_share + gap;
    return -(fmaxf(log_student_share, teacher) + log1pf(expf(-fabsf(log_student_share - teacher))));
  }

  float beta;
  float log_student_share;
  float log_teacher_share;
};

struct RunningDivergence {
  Logprobs student;
  Logprobs teacher;
  Mixture mixture;
  float student_kl = 0;
  float teacher_kl = 0;

  template <int N>
  __device__ void add(int64_t row, int64_t col) {
    Pack<N> of_student;
    Pack<N> of_teacher;
    student.read(of_student, row, col);
    teacher.read(of_teacher, row, col);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float gap = of_teacher[i] - of_student[i];
      const float ratio = mixture.log_ratio(gap);
      student_kl += expf(of_student[i]) * ratio;
      teacher_kl += expf(of_teacher[i]) * (ratio + gap);
    }
  }
};

constexpr int kLogitsInPack = kVectorWidth<float>;

// One block a row. Its first `packs` packs are read by vector accesses, and the rest one by one.
__global__ void __launch_bounds__(kMaxRowThreads)
    divergence_kernel(Matrix<float> out, RunningDivergence sums, int64_t cols, int64_t packs) {
  const int64_t row = blockIdx.x;
  for (int64_t pack = threadIdx.x; pack < packs; pack += blockDim.x) sums.add<kLogitsInPack>(row, pack * kLogitsInPack);
  for (int64_t col = packs * kLogitsInPack + threadIdx.x; col < cols; col += blockDim.x) sums.add<1>(row, col);
  const float student_kl = block_sum(sums.student_kl);
  const float teacher_kl = block_sum(sums.teacher_kl);
  if (threadIdx.x != 0) return;
  *out.at(row, op::DivergenceStatistics::kStudentKl) = student_kl;
  *out.at(row, op::DivergenceStatistics::kTeacherKl) = teacher_kl;
}

template <class T>
struct DivergenceGradientBody {
  static constexpr int kWidth = kVectorWidth<T, float>;
  Matrix<T> out;
  Logprobs student;
  Logprobs teacher;
  Mixture mixture;
  Matrix<float> student_kl;
  Matrix<float> weights;

  template <int N>
  __device__ void apply(int64_t row, int64_t col) const {
    Pack<N> values;
    Pack<N> of_teacher;
    const Pack<N> slopes = student.read(values, row, col);
    teacher.read(of_teacher, row, col);
    const float weight = weights.data[row];
    const float mean_ratio = student_kl.data[row];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float p = expf(values[i]);
      const float gradient =
          mixture.beta == 0 ? p - expf(of_teacher[i]) : p * (mixture.log_ratio(of_teacher[i] - values[i]) - mean_ratio);
      values[i] = weight * slopes[i] * gradient;
    }
    store(out.at(row, col), values);
  }
};

}  // namespace

void run(const op::DivergenceStatistics& op, const Context& context) {
  if (op.out.empty()) return;
  const Tensor& logits = op.student.logits;
  expect_shape(logits, {op.teacher.logits});
  const int64_t packs = rows_aligned(kLogitsInPack, {logits, op.teacher.logits}) ? logits.cols / kLogitsInPack : 0;
  launch(divergence_kernel, static_cast<unsigned>(op.out.rows), threads_for_row(logits.cols / kLogitsInPack), 0,
         context.stream, op.out, RunningDivergence{Logprobs(op.student), Logprobs(op.teacher), Mixture(op.beta)},
         logits.cols, packs);
}

void run(const op::DivergenceGradient& op, const Context& context) {
  with_type(op.out.dtype, [&]<class T>() {
    const DivergenceGradientBody<T> body{op.out,           Logprobs(op.student), Logprobs(op.teacher),
                                         Mixture(op.beta), op.student_kl,        op.weights};
    launch_elementwise(body, {op.out, op.student.logits, op.teacher.logits}, {}, context.stream);
  });
}

}  // namespace preftune::cuda
