#include "train/rehearsal.h"

#include <algorithm>

#include "train/sample_answers.h"

namespace preftune {
namespace {

// More than any device has, so that everything lies in one slab, as it will.
constexpr int64_t kEndlessBytes = int64_t{1} << 52;
// Other rows than the worst leave other gaps between tensors. This share of the working memory allows for them.
constexpr int64_t kGapsDivisor = 16;

int64_t answers_in_row(const JobSettings& settings) {
  const RowShape shape = objective_kind(settings.objective.name).shape;
  if (shape == RowShape::kRanking) return settings.data.max_replies;
  return shape == RowShape::kPair ? 2 : 1;
}

}  // namespace

Workload Workload::at_most(const JobSettings& settings, int64_t batch_rows) {
  const int64_t answers = answers_in_row(settings);
  const int64_t longest = 1 + answers * (settings.data.limits.row - 1);
  return {batch_rows, answers, longest, settings.data.limits.row, static_cast<double>(longest), true};
}

Workload Workload::of(const Dataset& rows, const Dataset* held_out, int64_t batch_rows) {
  Workload workload{.batch_rows = std::min(batch_rows, std::ssize(rows.rows)),
                    .mean_row = static_cast<double>(rows.tokens()) / static_cast<double>(rows.rows.size())};
  const auto meet = [&](const Row& row) {
    workload.answers = std::max(workload.answers, std::ssize(row.answers));
    workload.longest_row = std::max(workload.longest_row, row.tokens());
    for (const Tokens& answer : row.answers) {
      workload.longest_text = std::max(workload.longest_text, std::ssize(row.prompt) + std::ssize(answer));
    }
  };
  for (const Dataset* dataset : {&rows, held_out == nullptr ? &rows : held_out}) {
    for (const Row& row : dataset->rows) {
      meet(row);
      if (row.mismatched != nullptr) meet(*row.mismatched);
    }
  }
  return workload;
}

Workload Workload::cut_to(int64_t text) const {
  const int64_t row = std::min(longest_row, 1 + answers * (text - 1));
  return {batch_rows, answers, row, text, std::min(mean_row, static_cast<double>(row)), uniform};
}

int64_t rows_in_micro_batch(const PlannedJob& job, const Layout& layout) {
  return std::min(job.settings.job.rows_per_micro_batch, ceil_div(job.workload.batch_rows, layout.data));
}

// One micro-batch for each data rank, all of copies of one row.
struct Rehearsal::Rows {
  std::unique_ptr<Row> row;
  Batch batch;
  int64_t tokens_of_rank;
};

Rehearsal::Rehearsal(const PlannedJob& job, const Machine& machine, const Layout& layout, int tensor_rank)
    : job_(job),
      layout_(layout),
      device_(std::make_unique<ShapeBackend>(machine.rates), job.precision),
      mesh_(machine.ranks, layout.mesh(), tensor_rank,
            [&](int size, int stride) {
              const bool in_node = size * stride <= machine.ranks_per_node;
              return backend().imagine_group(size, in_node ? machine.in_node : machine.between_nodes,
                                             stride < layout.tensor ? tensor_traffic_ : data_traffic_);
            }),
      place_{device_, mesh_, layout_},
      objective_(make_objective(job.settings.job.objective)) {
  device_.pool().reserve(kEndlessBytes);
  device_.pool(Memory::kPinned).reserve(kEndlessBytes);
  if (job.model.tuning.training) {
    learner_.emplace(place_, job.settings, job.model);
  } else {
    frozen_.emplace(place_, job.model);
  }
  model().decoder.reserve_positions(job.positions());

  const Parameters& parameters = model().parameters;
  at_rest_.state = parameters.bytes();
  if (learner_) at_rest_.state.optimizer += learner_->optimizer.bytes();
  for (const TensorInfo& tensor : parameters.global_tensors()) {
    const bool added = tensor.name.find(".lora_") != std::string::npos || tensor.name.starts_with(kValueHead);
    if (!added) at_rest_.parameters += tensor.rows() * tensor.cols();
  }
  for (const TensorInfo& tensor : parameters.global_tensors(Role::kTrained))
    at_rest_.trained_parameters += tensor.rows() * tensor.cols();
}

// The most tokens, with as many of them as can be in answers.
Rehearsal::Rows Rehearsal::worst_micro_batches(int64_t most_rows) const {
  const Workload& workload = job_.workload;
  const int64_t longest = workload.longest_row;
  const int64_t tokens = std::min(most_rows * longest, std::max(layout_.micro_batch_tokens, longest));
  const int64_t count = workload.uniform ? tokens / longest : ceil_div(tokens, longest);
  const int64_t length = std::max(workload.answers + 1, std::min(longest, tokens / count));

  auto row = std::make_unique<Row>(Row{.prompt = {0}, .reference = std::vector<float>(workload.answers)});
  for (int64_t i = 0; i < workload.answers; ++i)
    row->answers.emplace_back(split(length - 1, workload.answers, i).size());
  row->ranked = workload.answers > 2;
  row->mismatched = row.get();
  Batch batch(count * layout_.data, row.get());
  return {std::move(row), std::move(batch), count * length};
}

// What one micro-batch costs is multiplied by their number, and what follows them counts once.
void Rehearsal::take_step(Usage& usage) {
  const Rows rows = worst_micro_batches(rows_in_micro_batch(job_, layout_));
  const Workload& workload = job_.workload;
  const double micro_batches = std::max(1.0, static_cast<double>(ceil_div(workload.batch_rows, layout_.data)) *
                                                 workload.mean_row / static_cast<double>(rows.tokens_of_rank));
  const double started = backend().seconds();
  tensor_traffic_ = data_traffic_ = 0;
  const auto count_further_micro_batches = [&] {
    usage.step_seconds = (micro_batches - 1) * (backend().seconds() - started);
    usage.tensor_traffic = (micro_batches - 1) * tensor_traffic_;
    if (model().parameters.scatters_gradients()) usage.data_traffic = (micro_batches - 1) * data_traffic_;
  };
  if (learner_) {
    learner_->update(*objective_, rows.batch, RandomStream(0), 0, count_further_micro_batches);
  } else {
    BatchRunner(place_, job_.settings.job, model()).read(rows.batch, objective_->reading());
    count_further_micro_batches();
  }
  usage.step_seconds += backend().seconds() - started;
  usage.tensor_traffic += tensor_traffic_;
  usage.data_traffic += data_traffic_;
}

Usage Rehearsal::run(const Layout& layout) {
  layout_ = layout;
  MemoryPool& pool = device_.pool();
  pool.forget_peaks();
  const JobSettings& settings = job_.settings.job;
  Usage usage = at_rest_;

  if (job_.reference) {
    LoadedModel reference(place_, *job_.reference);
    BatchRunner(place_, settings, reference).read(worst_micro_batches(settings.rows_per_micro_batch).batch, {});
  }
  take_step(usage);
  if (learner_ && job_.settings.evaluates()) {
    JobSettings evaluation = settings;
    evaluation.rows_per_micro_batch = settings.eval_rows_per_micro_batch;
    BatchRunner(place_, evaluation, model())
        .read(worst_micro_batches(evaluation.rows_per_micro_batch).batch, objective_->reading());
    rehearse_sample_answers(place_, job_.settings, model(), job_.workload.longest_text);
  }
  usage.peak = pool.peak_bytes();
  usage.reserve = pool.reach_bytes() + (pool.reach_bytes() - pool.live_bytes()) / kGapsDivisor;
  usage.pinned = device_.pool(Memory::kPinned).reach_bytes();
  return usage;
}

}  // namespace preftune
