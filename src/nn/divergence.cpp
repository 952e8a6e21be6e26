#include "nn/divergence.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "nn/row_scatter.h"

namespace preftune::nn {

Divergence::Side::Side(Input input, const data::Targets& targets, int64_t chunk)
    : head(&input.head),
      sources(gather_rows(head->context_.device, input.hidden, targets.sources, head->input_scale_)),
      logits(head->context_.device.empty(DType::kFp32, std::min(sources.rows, chunk), head->table_.padded_share())),
      log_sum_exp(head->context_.device.empty(DType::kFp32, 1, sources.rows)) {}

void Divergence::Side::compute_logits(Range targets) const {
  head->compute_logits(logits.slice_rows({0, targets.size()}), sources.slice_rows(targets));
}

op::Distribution Divergence::distribution(const Side& side, Range targets) const {
  return {side.logits.slice_rows({0, targets.size()}).slice_cols({0, columns_}), side.log_sum_exp.slice_cols(targets),
          side.head->soft_cap(), 1 / settings_.temperature};
}

// The mixture needs both probabilities themselves, so the ranks agree on a chunk's log-sum-exps before they go on.
// That costs a wait for the device, and saves computing every logit a third time.
void Divergence::normalise(Range targets, const Tensor& no_labels, Readback& readback) {
  const LayerContext& context = student_.head->context_;
  const int64_t count = targets.size();
  const Buffer statistics = context.device.empty(DType::kFp32, 2 * count, op::LogitStatistics::kColumns);
  const std::array sides{std::pair{&student_, Range{0, count}}, std::pair{&teacher_, Range{count, 2 * count}}};
  for (const auto& [side, rows] : sides) {
    const op::Distribution of = distribution(*side, targets);
    context.device.run(op::LogitStatistics{statistics.slice_rows(rows), of.logits, no_labels.slice_cols({0, count}),
                                           of.soft_cap, of.scale});
  }
  std::vector<float> all;
  readback.ask(student_.head->gather_from_group(statistics), all);
  readback.finish();
  for (const auto& [side, rows] : sides) {
    std::vector<float> log_sum_exp;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Softmax softmax(all, context.tensor.size(), row);
      log_sum_exp.push_back(softmax.log_sum_exp);
      if (side == &student_) entropies.push_back(softmax.entropy);
    }
    context.device.run(op::Copy{side->log_sum_exp.slice_cols(targets), context.device.upload(view_of(log_sum_exp))});
  }
}

Divergence::Divergence(Input student, Input teacher, const data::Targets& targets, const DivergenceSettings& settings,
                       Readback& readback)
    : settings_(settings),
      student_(student, targets, settings.chunk),
      teacher_(teacher, targets, settings.chunk),
      columns_(
          std::clamp<int64_t>(settings.compared_tokens - student.head.share().begin, 0, student.head.share().size())) {
  using enum op::DivergenceStatistics::Column;
  require(student.head.table_.size == teacher.head.table_.size, "the teacher's vocabulary is divided as the student's");
  const LayerContext& context = student.head.context_;
  const int64_t count = student_.sources.rows;
  const std::vector<int32_t> absent(student_.logits.rows, -1);
  const Buffer no_labels = context.device.upload(view_of(absent));
  const Buffer statistics = context.device.empty(DType::kFp32, count, kColumns);
  for (const Range chunk : logit_chunks(count, settings.chunk)) {
    student_.compute_logits(chunk);
    teacher_.compute_logits(chunk);
    normalise(chunk, no_labels, readback);
    context.device.run(op::DivergenceStatistics{statistics.slice_rows(chunk), distribution(student_, chunk),
                                                distribution(teacher_, chunk), settings.beta});
  }

  std::vector<float> all;
  readback.ask(student.head.gather_from_group(statistics), all);
  readback.finish();
  const double beta = settings.beta;
  for (int64_t target = 0; target < count; ++target) {
    double student_kl = 0;
    double teacher_kl = 0;
    for (int rank = 0; rank < context.tensor.size(); ++rank) {
      student_kl += all[(rank * count + target) * kColumns + kStudentKl];
      teacher_kl += all[(rank * count + target) * kColumns + kTeacherKl];
    }
    const double mixed = beta * teacher_kl + (1 - beta) * student_kl;
    divergences.push_back(static_cast<float>(beta == 0 ? teacher_kl : beta == 1 ? student_kl : mixed));
    student_kls_.push_back(static_cast<float>(student_kl));
  }
}

void Divergence::backward(const data::Targets& targets, std::span<const float> gradients,
                          const Tensor& hidden_gradient) const {
  const Head& head = *student_.head;
  Device& device = head.context_.device;
  const int64_t count = student_.sources.rows;
  std::vector<float> weight_of_target(gradients.begin(), gradients.end());
  for (float& weight : weight_of_target) weight *= settings_.beta < 1 ? 1 - settings_.beta : 1;
  const Buffer weights = device.upload(view_of(weight_of_target));
  const Buffer student_kls = device.upload(view_of(student_kls_));

  const bool in_place = device.compute_type() == DType::kFp32;
  const Buffer rounded = device.activations(in_place ? 0 : student_.logits.rows, student_.logits.cols);
  std::vector<Range> last_first = logit_chunks(count, settings_.chunk);
  std::ranges::reverse(last_first);
  for (const Range chunk : last_first) {
    if (chunk.end != count) {
      student_.compute_logits(chunk);
      teacher_.compute_logits(chunk);
    }
    const Tensor gradient = (in_place ? student_.logits : rounded).slice_rows({0, chunk.size()});
    device.run(op::DivergenceGradient{gradient.slice_cols({0, columns_}), distribution(student_, chunk),
                                      distribution(teacher_, chunk), student_kls.slice_cols(chunk),
                                      weights.slice_cols(chunk), settings_.beta});
    device.run(op::Zero{gradient.slice_cols({columns_, gradient.cols})});
    head.backward_from_logits(student_.sources.slice_rows(chunk), gradient);
  }
  RowScatter(device, targets.sources).add(hidden_gradient, student_.sources, head.input_scale_);
}

}  // namespace preftune::nn
