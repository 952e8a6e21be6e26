#include "train/batch_runner.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/log.h"
#include "model/router_loss.h"
#include "nn/divergence.h"
#include "train/needed_flops.h"
#include "train/target_share.h"

namespace preftune::train {
namespace {

nn::Keep kept_under(runtime::Recompute recompute) {
  if (recompute == runtime::Recompute::kNone) return nn::Keep::kEverything;
  return recompute == runtime::Recompute::kSelective ? nn::Keep::kForSelectiveRecompute : nn::Keep::kForFullRecompute;
}

}  // namespace

// One micro-batch, between its forward pass and its backward pass.
struct BatchRunner::Pass {
  data::TokenValues of_row(size_t index, std::vector<float>& values) const {
    return values.empty() ? data::TokenValues{} : packed.values_of(index, values);
  }

  data::PackedBatch packed;
  model::Decoder::Saved trunk;
  TargetShare targets;
  nn::Head::Saved tokens;
  nn::ScalarHead::Saved scalars;
  std::vector<float> router_loss;  // Its sum over the rows, or nothing.
  std::vector<float> logprob_gradients;
  std::vector<float> scalar_gradients;
  std::optional<nn::Divergence> divergence;
  std::vector<params::Parameters::Unsharded> teacher_head;  // The backward pass computes its logits again.
  std::vector<float> divergences;
  std::vector<float> divergence_gradients;
};

// A rank with no rows that must join the others' collectives runs a row of padding, whose gradients stay zero.
BatchRunner::Pass BatchRunner::forward(const data::Batch& rows, const objectives::Outputs& outputs,
                                       const Dropout& dropout, nn::Keep keep,
                                       std::optional<double> router_weight) const {
  model::Decoder& decoder = model_.decoder;
  data::Example padding{.prompt = {0}, .completions = {{.tokens = {0}}}};
  const runtime::Layout& layout = place_.layout;
  const bool has_router_loss = router_weight && settings_.router_loss != 0 && !rows.empty();
  std::optional<model::Decoder::Saved> taught;
  Pass pass = [&] {
    const Timers::Phase phase = place_.device.phase("forward");
    data::PackedBatch packed(rows.empty() ? data::Batch{&padding} : rows, outputs.scored, dropout);
    if (outputs.divergence) {
      // It goes first, so that its activations are gone before the student's pile up.
      const Timers::Phase in_teacher = place_.device.phase("teacher");
      taught.emplace(teacher_.value().model->decoder.forward(packed.tokens(), {.tile_tokens = layout.mlp_tile}));
    }
    model::Decoder::Saved trunk =
        decoder.forward(packed.tokens(), {keep, layout.mlp_tile, has_router_loss, layout.offloads_activations});
    TargetShare targets(packed.targets(), trunk.mine, place_.mesh.context.host());
    return Pass{std::move(packed), std::move(trunk), std::move(targets)};
  }();
  const Timers::Phase phase = place_.device.phase("head");
  const data::Targets& targets = pass.targets.mine();
  nn::Readback readback(place_.device);
  if (has_router_loss)
    readback.ask(model::add_router_loss(place_.device, pass.trunk, *router_weight * settings_.router_loss),
                 pass.router_loss);
  if (outputs.scalars) decoder.scalar_head().forward(pass.trunk.hidden(), targets.sources, readback, pass.scalars);
  if (taught) {
    const Teacher& teacher = teacher_.value();
    pass.divergence = nn::Divergence(
        {decoder.head(), pass.trunk.hidden()}, {teacher.model->decoder.head(), taught->hidden()}, targets,
        {outputs.divergence.value(), outputs.temperature, teacher.compared_tokens, layout.logit_chunk}, readback);
    pass.teacher_head = std::move(taught->head_groups);
    pass.divergences = std::move(pass.divergence->divergences);
    pass.tokens.entropies = std::move(pass.divergence->entropies);
  } else if (outputs.tokens) {
    pass.tokens =
        decoder.head().forward(pass.trunk.hidden(), targets, layout.logit_chunk, readback, outputs.temperature);
  }
  readback.finish();
  if (outputs.scalars) pass.targets.gather({&pass.scalars.scalars});
  if (taught) {
    pass.targets.gather({&pass.divergences, &pass.tokens.entropies});
  } else if (outputs.tokens) {
    pass.targets.gather({&pass.tokens.logprobs, &pass.tokens.entropies, &pass.tokens.correct});
  }
  pass.logprob_gradients.resize(pass.tokens.logprobs.size());
  pass.scalar_gradients.resize(pass.scalars.scalars.size());
  pass.divergence_gradients.resize(pass.divergences.size());
  return pass;
}

void BatchRunner::add_loss(Pass& pass, const objectives::Objective& objective, const data::Batch& rows,
                           size_t batch_rows, double loss_scale, objectives::Metrics& metrics) const {
  const Timers::Phase phase = place_.device.phase("loss");
  for (size_t i = 0; i < rows.size(); ++i) {
    objective.loss(
        *rows[i],
        {pass.of_row(i, pass.tokens.logprobs), pass.of_row(i, pass.tokens.entropies),
         pass.of_row(i, pass.tokens.correct), pass.of_row(i, pass.scalars.scalars), pass.of_row(i, pass.divergences)},
        {pass.of_row(i, pass.logprob_gradients), pass.of_row(i, pass.scalar_gradients),
         pass.of_row(i, pass.divergence_gradients)},
        metrics);
  }
  for (float& gradient : pass.logprob_gradients) gradient *= static_cast<float>(loss_scale);
  for (float& gradient : pass.scalar_gradients) gradient *= static_cast<float>(loss_scale);
  for (float& gradient : pass.divergence_gradients) gradient *= static_cast<float>(loss_scale);
  if (pass.router_loss.empty()) return;
  const double share = pass.router_loss.front() / static_cast<double>(batch_rows);
  metrics["aux_loss"] += share;
  metrics["loss"] += settings_.router_loss * share;
}

void BatchRunner::backward(Pass pass, params::GradReducer& sum) const {
  const Timers::Phase phase = place_.device.phase("backward");
  const model::Decoder& decoder = model_.decoder;
  const data::Targets& targets = pass.targets.mine();
  const auto mine = [&](const std::vector<float>& gradients) { return pass.targets.select(gradients); };
  const auto through_heads = [&](const Tensor& hidden_gradient) {
    const Timers::Phase in_heads = place_.device.phase("head");
    if (!pass.logprob_gradients.empty())
      decoder.head().backward(std::move(pass.tokens), targets, mine(pass.logprob_gradients), hidden_gradient);
    if (pass.divergence) pass.divergence->backward(targets, mine(pass.divergence_gradients), hidden_gradient);
    pass.divergence.reset();
    pass.teacher_head.clear();
    if (!pass.scalar_gradients.empty()) {
      decoder.scalar_head().backward(std::exchange(pass.scalars, {}), targets.sources, mine(pass.scalar_gradients),
                                     hidden_gradient);
    }
  };
  decoder.backward(std::move(pass.trunk), through_heads, sum);
}

objectives::Metrics BatchRunner::prepare(objectives::Objective& objective, const data::Batch& batch) const {
  objectives::Metrics metrics = objective.prepare(batch);
  if (settings_.router_loss > 0) metrics["aux_loss"] = 0;
  return metrics;
}

std::vector<data::Batch> BatchRunner::my_micro_batches(const data::Batch& batch, int64_t most_rows) const {
  const parallel::Communicator& data = place_.mesh.data;
  const NeededFlops flops(model_);
  // It is the same in every kind of pass, so that each packs a batch alike.
  const auto cost = [&](const data::Example& row) { return flops.forward(row, {}); };
  return data::partition(batch, data.size(), data.rank(),
                         {.rows = most_rows, .tokens = place_.layout.micro_batch_tokens}, cost);
}

// The ranks meet before each micro-batch. So however many rows there are, a wait longer than collective_timeout means
// that a rank is stuck, and not that they have drifted apart. `task` names a progress bar, or is null.
void BatchRunner::in_rounds(const data::Batch& batch, int64_t most_rows, const char* task,
                            const std::function<void(const data::Batch&)>& work) const {
  const std::vector<data::Batch> micro_batches = my_micro_batches(batch, most_rows);
  std::optional<Progress> progress;
  if (task != nullptr) progress.emplace(task, std::ssize(micro_batches));
  for (int64_t done = 0; const data::Batch& rows : micro_batches) {
    done = place_.mesh.data.max(done) + 1;
    if (!rows.empty() || model_.parameters.gathers_values()) work(rows);
    if (progress) progress->update(done, fmt::format("{}/{}", done, micro_batches.size()));
  }
}

void BatchRunner::all_reduce(const objectives::Objective& objective, objectives::Metrics& metrics) const {
  // A minimum travels as the maximum of its negative.
  const auto sign_of_extreme = [&](const std::string& name) {
    const objectives::Reduction reduction = objective.reduction_of(name);
    return reduction == objectives::Reduction::kMax ? 1 : reduction == objectives::Reduction::kMin ? -1 : 0;
  };
  std::vector<double> sums;
  std::vector<double> maxima;
  for (const auto& [name, value] : metrics) {
    const int sign = sign_of_extreme(name);
    (sign == 0 ? sums : maxima).push_back(sign < 0 ? -value : value);
  }
  place_.mesh.data.sum(std::span(sums));
  place_.mesh.data.max(std::span(maxima));
  auto sum = sums.begin();
  auto maximum = maxima.begin();
  for (auto& [name, value] : metrics) {
    const int sign = sign_of_extreme(name);
    value = sign == 0 ? *sum++ : sign * *maximum++;
  }
}

objectives::Metrics BatchRunner::train(objectives::Objective& objective, const data::Batch& batch,
                                       const Dropout& dropout, double loss_scale, params::GradReducer& sum) const {
  objectives::Metrics metrics = prepare(objective, batch);
  std::vector<data::Batch> micro_batches = my_micro_batches(batch, settings_.train_rows);
  if (!model_.parameters.scatters_gradients()) std::erase(micro_batches, data::Batch{});
  for (const data::Batch& rows : micro_batches) {
    Pass pass = forward(rows, objective.outputs(), dropout, kept_under(place_.layout.recompute),
                        loss_scale / static_cast<double>(batch.size()));
    add_loss(pass, objective, rows, batch.size(), loss_scale, metrics);
    sum.begin_micro_batch(&rows == &micro_batches.back());
    backward(std::move(pass), sum);
    const Timers::Phase phase = place_.device.phase("gradient_sum");
    sum.end_micro_batch();
  }
  return metrics;
}

void BatchRunner::pre_pass(const objectives::Objective& objective, const data::Batch& batch,
                           const Dropout& dropout) const {
  const data::Batch rows = objective.pre_pass_rows(batch);
  if (rows.empty()) return;
  const Timers::Phase phase = place_.device.phase("preview");
  score(rows, &data::Completion::policy_logprob, dropout);
}

objectives::Metrics BatchRunner::evaluate(objectives::Objective& objective, const data::Batch& rows) const {
  pre_pass(objective, rows);
  objectives::Metrics metrics = prepare(objective, rows);
  in_rounds(rows, settings_.eval_rows, "evaluation", [&](const data::Batch& micro_batch) {
    Pass pass = forward(micro_batch, objective.outputs(), {}, nn::Keep::kOutputOnly, 0);
    add_loss(pass, objective, micro_batch, rows.size(), 1, metrics);
  });
  all_reduce(objective, metrics);
  return metrics;
}

std::vector<std::vector<CompletionScores>> BatchRunner::forward_only(const data::Batch& batch,
                                                                     const objectives::Outputs& outputs,
                                                                     const Dropout& dropout) const {
  std::map<const data::Example*, int64_t> first_target;
  int64_t count = 0;
  for (const data::Example* row : batch) {
    if (!first_target.emplace(row, count).second) continue;
    for (const data::Completion& answer : row->completions) count += targets_of(answer, outputs.scored);
  }
  std::vector<float> logprobs(outputs.tokens ? count : 0);
  std::vector<float> scalars(outputs.scalars ? count : 0);
  in_rounds(batch, settings_.train_rows, nullptr, [&](const data::Batch& rows) {
    Pass pass = forward(rows, outputs, dropout, nn::Keep::kOutputOnly);
    for (size_t i = 0; i < rows.size(); ++i) {
      for (const auto& [mine, all] : {std::pair{&pass.tokens.logprobs, &logprobs}, {&pass.scalars.scalars, &scalars}}) {
        int64_t at = first_target[rows[i]];
        for (const std::span<float> answer : pass.of_row(i, *mine).completions) {
          std::ranges::copy(answer, all->begin() + std::exchange(at, at + std::ssize(answer)));
        }
      }
    }
  });
  place_.mesh.data.gather_disjoint(logprobs);
  place_.mesh.data.gather_disjoint(scalars);

  std::vector<std::vector<CompletionScores>> scores;
  for (const data::Example* row : batch) {
    Range targets{0, first_target[row]};
    const auto part_of = [&](const std::vector<float>& all) {
      return all.empty() ? all : std::vector(all.begin() + targets.begin, all.begin() + targets.end);
    };
    scores.emplace_back();
    for (const data::Completion& answer : row->completions) {
      targets = {targets.end, targets.end + targets_of(answer, outputs.scored)};
      scores.back().push_back({part_of(logprobs), part_of(scalars)});
    }
  }
  return scores;
}

void BatchRunner::score(const data::Batch& batch, std::optional<float> data::Completion::* total,
                        const Dropout& dropout) const {
  const std::vector<std::vector<CompletionScores>> scores = forward_only(batch, {}, dropout);
  for (size_t i = 0; i < batch.size(); ++i) {
    for (size_t j = 0; j < scores[i].size(); ++j)
      batch[i]->completions[j].*total = objectives::total_logprob(scores[i][j].logprobs);
  }
}

int64_t targets_of(const data::Completion& completion, data::Scored scored) {
  return scored == data::Scored::kEnds ? 1 : completion.loss_tokens();
}

}  // namespace preftune::train
