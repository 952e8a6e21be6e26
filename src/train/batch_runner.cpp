#include "train/batch_runner.h"

#include <map>
#include <utility>

#include "base/log.h"
#include "model/router_loss.h"

namespace preftune {
namespace {

// Enough tokens for products to run at full speed. More would only take memory.
constexpr int64_t kCpuMicroBatchTokens = 1024;
constexpr int64_t kGpuMicroBatchTokens = 8192;

// The ranks meet after each micro-batch. So however many rows there are, a wait longer than collective_timeout means
// that a rank is stuck, and not that they have drifted apart.
template <class Work>
void in_rounds(const Axis& data, const std::vector<Batch>& micro_batches, const Work& work) {
  const int64_t mine = std::ssize(micro_batches);
  for (int64_t round = 0; data.host().max(mine) > round; ++round) {
    if (round < mine) work(micro_batches[round], round + 1);
  }
}

// As in TRL, DPO has this loss unless the recipe says otherwise, and ORPO only where the model asks for it.
double router_loss_coefficient(const JobSettings& settings, const ModelConfig& model) {
  if (model.experts.count == 0) return 0;
  return settings.router_aux_loss_coef.value_or(settings.objective.name == "dpo" ? 0.001
                                                                                 : model.router_loss.value_or(0));
}

}  // namespace

BatchRunner::BatchRunner(const Runtime& runtime, const JobSettings& settings, const ModelConfig& model)
    : runtime_(runtime),
      train_rows_(settings.rows_per_micro_batch),
      eval_rows_(settings.eval_rows_per_micro_batch),
      tokens_(settings.micro_batch_tokens.value_or(runtime.kind() == DeviceKind::kCpu ? kCpuMicroBatchTokens
                                                                                      : kGpuMicroBatchTokens)),
      router_loss_(router_loss_coefficient(settings, model)) {
  if (settings.model.dropout) dropout_ = RandomStream(settings.model.seed).fork("dropout");
}

Metrics BatchRunner::prepare(Objective& objective, const Batch& batch) const {
  Metrics metrics = objective.prepare(batch);
  if (router_loss_ > 0) metrics["aux_loss"] = 0;
  return metrics;
}

// Adds the rows' shares to `metrics`. `sum` is as in Decoder::backward.
void BatchRunner::run(const Pass& pass, const Batch& rows, Metrics& metrics, GradientSum* sum) const {
  Decoder& decoder = pass.decoder;
  const PackedBatch packed(rows, pass.objective.reading().scored, pass.dropout);
  Decoder::Record record =
      decoder.forward(packed.tokens(), pass.backward ? Decoder::Keep::kForBackward : Decoder::Keep::kOutputOnly);
  Head::Record scores = decoder.head().forward(record.hidden(), packed.targets());
  std::vector<float> gradients(scores.logprobs.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    pass.objective.loss(*rows[i], {packed.values_of(i, scores.logprobs)}, {packed.values_of(i, gradients)}, metrics);
  }
  if (router_loss_ > 0) {
    const double share = pass.row_weight * add_router_loss(record, router_loss_ * pass.row_weight);
    metrics["aux_loss"] += share;
    metrics["loss"] += router_loss_ * share;
  }
  if (!pass.backward) return;
  Buffer hidden_gradient =
      decoder.head().backward(std::move(scores), record.hidden().rows, packed.targets(), gradients);
  decoder.backward(std::move(record), packed.tokens(), std::move(hidden_gradient), sum);
}

std::vector<Batch> BatchRunner::my_micro_batches(const Batch& batch, int64_t most_rows) const {
  const Axis& data = runtime_.mesh().data;
  return deal(batch, data.size(), data.rank(), {.rows = most_rows, .tokens = tokens_});
}

void BatchRunner::add_up(Metrics& metrics) const {
  std::vector<double> values;
  for (const auto& [name, value] : metrics) values.push_back(value);
  runtime_.mesh().data.host().sum(std::span(values));
  auto total = values.begin();
  for (auto& [name, value] : metrics) value = *total++;
}

Metrics BatchRunner::train(Decoder& decoder, Objective& objective, const Batch& batch, int64_t step,
                           GradientSum& sum) const {
  Metrics metrics = prepare(objective, batch);
  const Pass pass{decoder, objective, 1 / static_cast<double>(batch.size()), true,
                  dropout_ ? std::optional(dropout_->fork(step)) : std::nullopt};
  const std::vector<Batch> micro_batches = my_micro_batches(batch, train_rows_);
  for (const Batch& rows : micro_batches) {
    run(pass, rows, metrics, &rows == &micro_batches.back() ? &sum : nullptr);
  }
  const double norm = sum.finish();
  add_up(metrics);
  metrics["grad_norm"] = norm;
  return metrics;
}

Metrics BatchRunner::evaluate(Decoder& decoder, Objective& objective, const Batch& rows) const {
  Metrics metrics = prepare(objective, rows);
  const Pass pass{decoder, objective, 1 / static_cast<double>(rows.size()), false};
  const std::vector<Batch> micro_batches = my_micro_batches(rows, eval_rows_);
  Progress progress("evaluation", std::ssize(micro_batches));
  in_rounds(runtime_.mesh().data, micro_batches, [&](const Batch& micro_batch, int64_t done) {
    run(pass, micro_batch, metrics, nullptr);
    progress.update(done, fmt::format("{}/{}", done, micro_batches.size()));
  });
  add_up(metrics);
  Metrics named;
  for (const auto& [name, value] : metrics) named["eval_" + name] = value;
  return named;
}

void BatchRunner::score_reference(Decoder& decoder, const Batch& batch) const {
  std::map<const Row*, size_t> first_score;
  size_t count = 0;
  for (const Row* row : batch) first_score[row] = std::exchange(count, count + row->answers.size());

  std::vector<float> scores(count);
  in_rounds(runtime_.mesh().data, my_micro_batches(batch, train_rows_), [&](const Batch& rows, int64_t) {
    const PackedBatch packed(rows, Scored::kAnswers);
    const Decoder::Record record = decoder.forward(packed.tokens(), Decoder::Keep::kOutputOnly);
    std::vector<float> logprobs = decoder.head().forward(record.hidden(), packed.targets()).logprobs;
    for (size_t i = 0; i < rows.size(); ++i) {
      size_t at = first_score[rows[i]];
      for (const std::span<float> answer : packed.values_of(i, logprobs).answers) scores[at++] = total_logprob(answer);
    }
  });
  runtime_.mesh().data.host().overlay(scores);
  for (Row* row : batch) {
    const auto mine = std::span(scores).subspan(first_score[row], row->answers.size());
    row->reference.assign(mine.begin(), mine.end());
  }
}

Batch all_rows(Dataset& dataset) {
  Batch batch;
  for (Row& row : dataset.rows) batch.push_back(&row);
  return batch;
}

}  // namespace preftune
