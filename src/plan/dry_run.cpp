#include "plan/dry_run.h"

#include <algorithm>
#include <utility>

#include "rl/online_steps.h"

namespace preftune::plan {
namespace {

// Other rows than the worst leave other gaps between tensors. A sixteenth of the working memory allows for them. A
// small job has fewer tensors, so each gap weighs more.
int64_t room_for_gaps(int64_t working) { return std::max(working / 16, std::min(working / 4, int64_t{64} << 20)); }

// From ZeRO stage 2, a group's whole gradients come and go among the activations, and at stage 3 its weights too. A
// layer of experts is so large that one gap which is too small for it outweighs all the others.
int64_t room_for_experts(load::LoadedModel& model) {
  params::Parameters& parameters = model.parameters;
  if (!model.blueprint.config.has_experts() || !(parameters.gathers_values() || parameters.scatters_gradients()))
    return 0;
  int64_t words = 0;
  for (const params::ParamGroup& group : parameters.groups())
    words = std::max({words, group.trained_length, parameters.gathers_values() ? group.frozen_length : 0});
  return words * size_of(DType::kFp32);
}

int64_t tokens_of(const std::vector<data::Example>& copies) { return std::ssize(copies) * copies.front().tokens(); }

// The largest pass of appended turns: all sequences together fill a prefill, and each needs its logits.
void dry_run_turns(const runtime::ParallelContext& place, model::Decoder& decoder,
                   generate::GenerationSettings settings, const generate::CacheLimits& limits) {
  if (settings.max_new_tokens < 2) return;
  settings.end_tokens.push_back(0);
  generate::Engine engine(
      decoder, place.device, place.mesh, settings, limits, RandomStream(0),
      [](bool, std::span<generate::SampledToken> drawn) { std::ranges::fill(drawn, generate::SampledToken{}); });
  const Range ids = engine.submit({{0}, 0, static_cast<int>(limits.sequences)});
  engine.schedule();
  engine.step();
  const data::Tokens added(
      std::min(settings.max_new_tokens - 2, ceil_div(limits.prefill_tokens, limits.sequences) - 1));
  for (int64_t id = ids.begin; id < ids.end; ++id) engine.append(id, added);
  engine.schedule();
  engine.step();
}

}  // namespace

DryRun::DryRun(const PlannedJob& job, const runtime::Machine& machine, const runtime::Layout& layout,
               parallel::MeshRank rank, OperationObserver observer)
    : job_(job),
      rank_(machine, layout, job.precision, rank, std::move(observer)),
      objective_(objectives::make_objective(job.settings.objective)),
      rewards_(rank_) {
  const job::MicroBatchSettings micro_batches = job.settings.micro_batches(job.model.config);
  if (job.training) {
    learner_.emplace(rank_.place(), job.model, job.training->optimizer, micro_batches,
                     job.settings.keeps_reference_weights());
    learner_->observer = [this](train::Learner::Stage stage) { marks_.try_emplace(stage, rank_.spent()); };
  } else {
    frozen_.emplace(rank_.place(), job.model, micro_batches);
  }
  model().decoder.reserve_positions(job.positions());

  const params::Parameters& parameters = model().parameters;
  at_rest_.state = parameters.bytes();
  if (learner_) at_rest_.state.optimizer += learner_->optimizer.bytes();
  if (learner_ && job.training->may_take_snapshots)
    at_rest_.snapshot = output::Snapshot::bytes_of(
        learner_->trained().without_moments_if(job.training->saves_only_model), rank_.place().mesh);
  if (job.reward_model) {
    const int64_t before = resting_bytes();
    rewards_.add_model(*job.reward_model,
                       rl::RewardModelSettings::of(job.settings, job.reward_model->config,
                                                   job.workload.longest_prompt() - job.workload.reset_tokens));
    at_rest_.state.weights += resting_bytes() - before;
  }
  if (job.teacher) {
    const int64_t before = resting_bytes();
    teacher_.emplace(rank_.place(), *job.teacher, micro_batches, job.positions());
    at_rest_.state.weights += resting_bytes() - before;
    (learner_ ? learner_->runner : frozen_->runner).set_teacher({&teacher_->model, job.model.config.vocabulary});
  }
  for (const TensorInfo& tensor : parameters.global_tensors()) {
    const bool added = hf::is_lora_factor(tensor.name) || tensor.name.starts_with(spec::kValueHead);
    if (!added) at_rest_.parameters += spec::parameters_in(tensor);
  }
  for (const TensorInfo& tensor : parameters.global_tensors(params::Role::kTrained))
    at_rest_.trained_parameters += spec::parameters_in(tensor);
}

DryRun::Measured DryRun::measure(const std::function<Expense()>& work) {
  MemoryPool& pool = rank_.device().pool();
  pool.forget_peaks();
  rank_.device().pool(Memory::kPinned).forget_peaks();
  const Expense step = work();
  return {step, pool.peak_bytes(), pool.reach_bytes()};
}

Usage DryRun::usage_of(const Measured& measured) {
  Usage usage = at_rest_;
  usage.peak = measured.peak;
  usage.reserve = measured.reach + std::max({room_for_gaps(measured.reach - resting_bytes()), room_for_experts(model()),
                                             teacher_ ? room_for_experts(teacher_->model) : 0});
  usage.pinned = rank_.device().pool(Memory::kPinned).reach_bytes();
  usage.largest_collective = rank_.largest_collective_bytes();
  usage.step_seconds = measured.step.seconds;
  usage.tensor_traffic = measured.step.tensor_bytes;
  usage.context_traffic = measured.step.context_bytes;
  usage.data_traffic = measured.step.data_bytes;
  return usage;
}

// Of rows of the usual length, which may be fewer tokens than the worst micro-batch has.
double DryRun::tokens_of_rank(int64_t batch_rows) const {
  return static_cast<double>(ceil_div(batch_rows, rank_.layout().data)) * job_.workload.mean_row;
}

// From the marks of an update of `tokens_run`. What its micro-batch cost is scaled, and what followed counts once.
Expense DryRun::update_of(int64_t batch_rows, int64_t tokens_run) {
  using enum train::Learner::Stage;
  Expense passes = marks_.at(kMicroBatchesDone) - marks_.at(kBegin);
  if (!model().parameters.scatters_gradients()) passes.data_bytes = 0;  // Only the last micro-batch sends them.
  return marks_.at(kEnd) - marks_.at(kBegin) +
         passes * (tokens_of_rank(batch_rows) / static_cast<double>(tokens_run) - 1);
}

// A step's samples are too many to train on in a dry run, so their sampling is run apart. Every completion is taken to
// reach the limit.
Expense DryRun::sample() {
  const runtime::ParallelContext place = rank_.place();
  const int64_t group = job_.settings.online->group;
  const int64_t prompt = job_.workload.longest_prompt();
  generate::GenerationSettings asked = job_.settings.online->generation;
  asked.max_new_tokens = job_.workload.new_tokens;
  const Expense at_start = rank_.spent();
  const rl::SamplingSetup setup(place, model(), asked, most_samples_of_rank(job_, place.layout), group,
                                job_.settings.online->environment, prompt);
  const Expense gathering = rank_.spent() - at_start;
  dry_run_generation(place, model().decoder, setup.settings, setup.limits, group, prompt);
  if (job_.settings.online->environment.is_set()) dry_run_turns(place, model().decoder, setup.settings, setup.limits);

  // One longest prompt with a whole wave of samples gives the cost of a prefill, and then that of a decode step.
  const int64_t samples = samples_of_rank_in_step(job_, place.layout);
  const int64_t waves = ceil_div(samples, std::min(setup.limits.sequences, place.layout.cached_samples));
  const generate::Request request{data::Tokens(prompt), 0, static_cast<int>(ceil_div(samples, waves))};
  const generate::StandInSampler sampler = stand_in_sampler(asked, /*decodes_once=*/true);
  const Expense before = rank_.spent();
  Expense prefilled;
  generate::generate(model().decoder, place.device, place.mesh, {&request, 1}, setup.settings, setup.limits,
                     RandomStream(0), [&](bool decodes, std::span<generate::SampledToken> drawn) {
                       if (!decodes) prefilled = rank_.spent();
                       sampler(decodes, drawn);
                     });
  return gathering + (prefilled - before) * static_cast<double>(ceil_div(samples, group)) +
         (rank_.spent() - prefilled) * static_cast<double>(waves * (asked.max_new_tokens - 1));
}

const DryRun::Measured& DryRun::sampling() {
  const std::tuple key{rank_.layout().concurrent_samples, rank_.layout().cached_samples,
                       rank_.layout().gathers_to_sample};
  if (!samplings_.contains(key)) samplings_[key] = measure([&] { return sample(); });
  return samplings_.at(key);
}

Expense DryRun::evaluate_frozen() {
  const Workload& workload = job_.workload;
  if (job_.settings.online && !teacher_) {
    rewards_.assign({});
    return rewards_.of_token() * tokens_of_rank(workload.batch_rows);
  }
  std::vector<data::Example> rows =
      fullest_micro_batch(workload, rank_.layout(), most_rows_of_rank(job_, rank_.layout(), workload.batch_rows));
  const Expense before = rank_.spent();
  frozen_->runner.evaluate(*objective_, data::batch_of(rows));
  return (rank_.spent() - before) * (tokens_of_rank(workload.batch_rows) / static_cast<double>(tokens_of(rows)));
}

Expense DryRun::train_offline() {
  const Workload& workload = job_.workload;
  const Training& training = job_.training.value();
  train::EvalSampling sampling{.generation = train::EvalSampling::greedy(training.eval_max_new_tokens)};
  sampling.stand_in = stand_in_sampler(sampling.generation, /*decodes_once=*/true);
  if (training.evaluates && training.eval_samples > 0 && job_.model.config.has_token_head) {
    // The number of held-out rows is zero if it is not known. The longest prompt alone decides the size of the cache.
    sampling.prompts.assign(
        workload.held_out_rows > 0 ? std::min(workload.held_out_rows, training.eval_samples) : training.eval_samples,
        {0});
    sampling.prompts.back().resize(workload.longest_text);
  }
  train::OfflineSteps steps(rank_.place(), *learner_, *objective_, 0, std::move(sampling));

  std::vector<data::Example> rows =
      fullest_micro_batch(workload, rank_.layout(), most_rows_of_rank(job_, rank_.layout(), workload.batch_rows));
  marks_.clear();
  steps.take(data::batch_of(rows), 1, 0);
  if (training.evaluates) {
    std::vector<data::Example> held_out =
        fullest_micro_batch(workload, rank_.layout(), job_.settings.eval_rows_per_micro_batch);
    steps.evaluate(data::batch_of(held_out));
  }
  return update_of(workload.batch_rows, tokens_of(rows));
}

void DryRun::run_online(const RolloutShape& shape, const job::UpdateSettings& updates,
                        const std::function<void(train::Steps&, const data::Batch&)>& work) {
  rl::OnlineStepSettings settings = rl::OnlineStepSettings::of(job_.settings);
  settings.updates = updates;
  rl::RolloutSettings sampling{.generation = job_.settings.online->generation, .group = shape.group};
  sampling.generation.max_new_tokens = shape.new_tokens;
  sampling.stand_in = stand_in_sampler(sampling.generation, /*decodes_once=*/false);
  rl::OnlineSteps steps(rank_.place(), *learner_, dynamic_cast<objectives::OnlineObjective&>(*objective_), settings,
                        sampling, rewards_);
  std::vector<data::Example> prompts(shape.prompts, {.prompt = data::Tokens(shape.prompt_length)});
  marks_.clear();
  work(steps, data::batch_of(prompts));
}

// Without the sampling, and without the reward program, whose time is unknown.
Expense DryRun::train_online() {
  const job::JobSettings& settings = job_.settings;
  const job::UpdateSettings& updates = settings.online->updates;
  const runtime::Layout& layout = rank_.layout();
  const int64_t batch_rows = job_.workload.batch_rows;
  const int64_t mini_batch = updates.mini_batch(batch_rows, 0).size();
  const int64_t scored_rows = most_rows_of_rank(job_, layout, batch_rows);
  const int64_t updated_rows = most_rows_of_rank(job_, layout, mini_batch);
  // Further epochs only repeat the first, but GRPO scores the old policy only when it has several updates.
  const bool needs_two = updates.epochs * updates.mini_batches > 1 && !objective_->outputs().scalars;
  const job::UpdateSettings fewest{.epochs = needs_two ? 2 : 1, .mini_batch_size = updated_rows};
  const auto take = [](train::Steps& steps, const data::Batch& prompts) { steps.take(prompts, 1, 0); };

  if (job_.training->evaluates) {
    const int64_t samples = settings.eval_rows_per_micro_batch;
    run_online(fullest_rollouts(job_, layout, samples, micro_batch_limit(job_, samples)).front(), fewest,
               [](train::Steps& steps, const data::Batch& prompts) { steps.evaluate(prompts); });
  }
  // The passes that score the samples have larger micro-batches than a small mini-batch has.
  if (scored_rows > updated_rows)
    run_online(fullest_rollouts(job_, layout, settings.rows_per_micro_batch, scored_rows).front(), fewest, take);
  const std::vector<RolloutShape> shapes = fullest_rollouts(job_, layout, settings.rows_per_micro_batch, updated_rows);
  for (size_t i = shapes.size(); i-- > 0;) run_online(shapes[i], fewest, take);

  const int64_t tokens = shapes.front().tokens();
  const Expense scoring = marks_.at(train::Learner::Stage::kBegin) - rewards_.spent_at_end();
  return (rewards_.of_token() + scoring * (1 / static_cast<double>(tokens))) * tokens_of_rank(batch_rows) +
         update_of(mini_batch, tokens) * static_cast<double>(updates.epochs * updates.updates_in_epoch(batch_rows));
}

Usage DryRun::run_sampling(const runtime::Layout& layout) {
  rank_.set_layout(layout);
  return usage_of(sampling());
}

Usage DryRun::run(const runtime::Layout& layout) {
  rank_.set_layout(layout);
  const job::JobSettings& settings = job_.settings;
  const Measured sampled = settings.online ? sampling() : Measured{};
  const Measured rest = measure([&] {
    if (job_.reference) {
      const train::FrozenModel reference(rank_.place(), *job_.reference,
                                         settings.micro_batches(job_.reference->config));
      std::vector<data::Example> rows = fullest_micro_batch(job_.workload, layout, settings.rows_per_micro_batch);
      reference.runner.score(data::batch_of(rows), &data::Completion::reference_logprob);
    }
    return !learner_ ? evaluate_frozen() : settings.online ? train_online() : train_offline();
  });
  return usage_of({sampled.step + rest.step, std::max(sampled.peak, rest.peak), std::max(sampled.reach, rest.reach)});
}

void dry_run_generation(const runtime::ParallelContext& place, model::Decoder& decoder,
                        generate::GenerationSettings settings, const generate::CacheLimits& limits, int64_t group,
                        int64_t longest_prompt) {
  // No pass takes more memory for longer sequences, and all of these can then be in the cache at once.
  settings.max_new_tokens = std::min<int64_t>(settings.max_new_tokens, 2);
  generate::generate(decoder, place.device, place.mesh, fullest_requests(limits, group, longest_prompt), settings,
                     limits, RandomStream(0), stand_in_sampler(settings, /*decodes_once=*/true));
}

}  // namespace preftune::plan
