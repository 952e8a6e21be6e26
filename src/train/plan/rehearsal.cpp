#include "train/plan/rehearsal.h"

#include <algorithm>
#include <utility>

#include "generate/generator.h"
#include "train/online/online_steps.h"
#include "train/sample_answers.h"
#include "train/snapshot.h"

namespace preftune::train {
namespace {

RewardModelSettings scoring_of(const PlannedJob& job) {
  return reward_model_settings(job.settings.job, job.reward_model.value().config,
                               job.workload.longest_text - job.workload.new_tokens);
}

// More than any device has, so that everything lies in one slab, as it will.
constexpr int64_t kEndlessBytes = int64_t{1} << 52;
// Other rows than the worst leave other gaps between tensors. A sixteenth of the working memory allows for them. A
// small job has fewer tensors, so each gap weighs more.
int64_t room_for_gaps(int64_t working) { return std::max(working / 16, std::min(working / 4, int64_t{64} << 20)); }

// With so many sequences a decode step is no longer bound by reading the weights, so more would only take memory.
constexpr int64_t kEnoughSequences = 256;

int64_t prompts_in_step(const PlannedJob& job) {
  return job.workload.batch_rows * job.workload.answers / job.settings.job.samples_per_row();
}

// The most that a data rank is dealt, in a step or in an evaluation.
int64_t most_samples_of_rank(const PlannedJob& job, const runtime::Layout& layout) {
  const int64_t prompts = std::max(prompts_in_step(job), job.workload.held_out_rows);
  return samples_of_a_rank(prompts, job.settings.job.samples_per_row(), layout.data);
}

// In the workload's rows.
int64_t micro_batch_limit(const PlannedJob& job, int64_t setting) {
  return job.settings.job.online ? std::max<int64_t>(1, setting / job.workload.answers) : setting;
}

// In rows of the longest kind. Tokens alone bound such a micro-batch, and micro_batch_tokens gives them if it is set.
int64_t packed_micro_batch_limit(const PlannedJob& job) {
  const JobSettings& settings = job.settings.job;
  if (settings.runtime.layout.micro_batch_tokens) return job.workload.batch_rows;
  return std::max<int64_t>(1, settings.rows_per_micro_batch * settings.data.limits.row / job.workload.longest_row);
}

int64_t most_rows_of_rank(const PlannedJob& job, const runtime::Layout& layout, int64_t batch_rows) {
  if (job.settings.job.packing) return std::min(packed_micro_batch_limit(job), ceil_div(batch_rows, layout.data));
  // Samples that share a prompt are dealt together, so a rank may get a group more than its share.
  const int64_t together = job.settings.job.online ? job.settings.job.online->group / job.workload.answers : 1;
  return std::min({micro_batch_limit(job, job.settings.job.rows_per_micro_batch), batch_rows,
                   ceil_div(batch_rows, layout.data) + (together > 1 && layout.data > 1 ? together : 0)});
}

}  // namespace

std::optional<load::Blueprint> blueprint_of(const std::optional<load::ModelSource>& source) {
  return source ? std::optional(load::Blueprint(*source)) : std::nullopt;
}

int64_t rows_in_micro_batch(const PlannedJob& job, const runtime::Layout& layout) {
  return most_rows_of_rank(job, layout, job.workload.batch_rows);
}

std::vector<std::vector<runtime::Layout>> ways_to_sample(const PlannedJob& job, runtime::Layout layout) {
  if (!job.settings.job.online) return {};
  const runtime::LayoutSettings& settings = job.settings.job.runtime.layout;
  std::vector<std::vector<runtime::Layout>> ways;
  for (const bool gathers : {true, false}) {
    if (settings.gathers_to_sample ? gathers != *settings.gathers_to_sample : gathers && !layout.divides_weights())
      continue;
    layout.gathers_to_sample = gathers;
    layout.concurrent_samples =
        settings.concurrent_samples.value_or(std::min(kEnoughSequences, most_samples_of_rank(job, layout)));
    ways.push_back({layout});
    while (!settings.concurrent_samples && layout.concurrent_samples > 1) {
      layout.concurrent_samples = ceil_div(layout.concurrent_samples, 2);
      ways.back().push_back(layout);
    }
  }
  return ways;
}

struct Rehearsal::Cost {
  Cost operator+(const Cost& other) const {
    return {seconds + other.seconds, tensor + other.tensor, data + other.data};
  }
  Cost operator*(double times) const { return {times * seconds, times * tensor, times * data}; }
  Cost operator-(const Cost& other) const { return *this + other * -1; }

  double seconds = 0;
  double tensor = 0;  // Bytes that are sent.
  double data = 0;
};

// One micro-batch for each data rank, all of copies of one row.
struct Rehearsal::Rows {
  std::unique_ptr<data::Row> row;
  data::Batch batch;
  int64_t tokens_of_rank;
};

Rehearsal::Rehearsal(const PlannedJob& job, const runtime::Machine& machine, const runtime::Layout& layout,
                     int tensor_rank, OperationObserver observer)
    : job_(job),
      layout_(layout),
      device_(std::make_unique<ShapeBackend>(machine.rates, std::move(observer)), job.precision),
      mesh_(machine.ranks, layout.mesh(), tensor_rank,
            [&](int size, int stride) {
              const bool in_node = size * stride <= machine.ranks_per_node;
              return backend().imagine_group(size, in_node ? machine.in_node : machine.between_nodes,
                                             stride < layout.tensor ? tensor_traffic_ : data_traffic_);
            }),
      place_{device_, mesh_, layout_},
      objective_(objectives::make_objective(job.settings.job.objective)) {
  device_.pool().reserve(kEndlessBytes);
  device_.pool(Memory::kPinned).reserve(kEndlessBytes);
  if (job.model.tuning.training) {
    learner_.emplace(place_, job.settings, job.model);
  } else {
    frozen_.emplace(place_, job.model);
  }
  model().decoder.reserve_positions(job.positions());

  const params::Parameters& parameters = model().parameters;
  at_rest_.state = parameters.bytes();
  if (learner_) at_rest_.state.optimizer += learner_->optimizer.bytes();
  if (learner_ && job.settings.run.may_save_in_background()) at_rest_.snapshot = Snapshot::bytes_of(*learner_, mesh_);
  if (job.reward_model) {
    const int64_t before = resting_bytes();
    reward_model_.emplace(place_, *job.reward_model, scoring_of(job));
    at_rest_.state.weights += resting_bytes() - before;
  }
  for (const TensorInfo& tensor : parameters.global_tensors()) {
    const bool added = hf::is_lora_factor(tensor.name) || tensor.name.starts_with(spec::kValueHead);
    if (!added) at_rest_.parameters += tensor.rows() * tensor.cols();
  }
  for (const TensorInfo& tensor : parameters.global_tensors(params::Role::kTrained))
    at_rest_.trained_parameters += tensor.rows() * tensor.cols();
}

// The most tokens, all of which but a prompt of up to this length are in answers.
Rehearsal::Rows Rehearsal::worst_micro_batches(int64_t most_rows, int64_t prompt) const {
  const Workload& workload = job_.workload;
  const int64_t longest = workload.longest_row;
  const int64_t tokens = layout_.most_tokens(most_rows, longest);
  const int64_t count = workload.uniform ? tokens / longest : ceil_div(tokens, longest);
  const int64_t length = std::max(workload.answers + 1, std::min(longest, tokens / count));

  prompt = std::min(prompt, length - workload.answers);
  auto row = std::make_unique<data::Row>(
      data::Row{.prompt = data::Tokens(prompt), .reference = std::vector<float>(workload.answers)});
  for (int64_t i = 0; i < workload.answers; ++i)
    row->answers.emplace_back(split(length - prompt, workload.answers, i).size());
  row->ranked = workload.answers > 2;
  row->mismatched = row.get();
  if (job_.settings.job.online) imagine_samples(*row);
  data::Batch batch(count * layout_.data, row.get());
  return {std::move(row), std::move(batch), count * length};
}

Rehearsal::Cost Rehearsal::spent() { return {backend().seconds(), tensor_traffic_, data_traffic_}; }

Rehearsal::Cost Rehearsal::cost_of(const std::function<void()>& work) {
  const Cost before = spent();
  work();
  return spent() - before;
}

// Below 1 where the usual rows of a step are less than the worst micro-batch.
double Rehearsal::micro_batches_in(int64_t batch_rows, const Rows& each) const {
  return static_cast<double>(ceil_div(batch_rows, layout_.data)) * job_.workload.mean_row /
         static_cast<double>(each.tokens_of_rank);
}

// Of a whole batch.
Rehearsal::Cost Rehearsal::read(const objectives::Reading& reading) {
  const Rows rows = worst_micro_batches(rows_in_micro_batch(job_, layout_));
  return cost_of([&] { BatchRunner(place_, job_.settings.job, model()).read(rows.batch, reading); }) *
         micro_batches_in(job_.workload.batch_rows, rows);
}

// What one micro-batch costs is multiplied by their number, and what follows them counts once.
Rehearsal::Cost Rehearsal::update(int64_t batch_rows) {
  const Rows rows = worst_micro_batches(most_rows_of_rank(job_, layout_, batch_rows));
  const Cost before = spent();
  Cost passes;
  const auto after_passes = [&] { passes = spent() - before; };
  const Cost once = cost_of([&] { learner_->update(*objective_, rows.batch, RandomStream(0), 0, after_passes); });
  if (!model().parameters.scatters_gradients()) passes.data = 0;
  return once + passes * (micro_batches_in(batch_rows, rows) - 1);
}

// Every answer is taken to reach the limit.
Rehearsal::Cost Rehearsal::sample() {
  const Workload& workload = job_.workload;
  const int64_t group = job_.settings.job.online->group;
  const int64_t prompt = workload.longest_text - workload.new_tokens;
  generate::GenerationSettings settings = job_.settings.job.online->generation;
  settings.max_new_tokens = workload.new_tokens;
  std::optional<SamplingSetup> setup;
  const Cost gathering = cost_of([&] { setup.emplace(place_, model(), settings); });
  const auto decode_and_prefill = [&](int64_t sequences, int64_t prefill_tokens) {
    generate::CacheLimits limits = generate::cache_limits(settings, sequences, prompt, group);
    limits.prefill_tokens = std::min(limits.prefill_tokens, prefill_tokens);
    return cost_of(
        [&] { generate::rehearse_generation(model().decoder, device_, mesh_, setup->settings, limits, prompt); });
  };
  const int64_t prefill_tokens = generate::CacheLimits().prefill_tokens;
  decode_and_prefill(std::min(layout_.concurrent_samples, most_samples_of_rank(job_, layout_)), prefill_tokens);

  // A prefill pass of one token costs as much as a decode step of one sequence, which tells the two kinds apart.
  const int64_t samples = samples_of_a_rank(prompts_in_step(job_), group, layout_.data);
  const int64_t waves = ceil_div(samples, layout_.concurrent_samples);
  const Cost one_token = decode_and_prefill(1, 1) * 0.5;
  const Cost decode_step = decode_and_prefill(ceil_div(samples, waves), 1) - one_token;
  const Cost prefill_pass = decode_and_prefill(1, prefill_tokens) - one_token;
  return gathering + decode_step * static_cast<double>(waves * (workload.new_tokens - 1)) +
         prefill_pass * static_cast<double>(ceil_div(samples, group) * ceil_div(prompt, prefill_tokens));
}

// The reward program's time is unknown.
Rehearsal::Cost Rehearsal::take_round() {
  const OnlineSettings& online = *job_.settings.job.online;
  const Workload& workload = job_.workload;
  Cost cost = sample();
  if (reward_model_) {
    const int64_t longest = scoring_of(job_).limits.row;
    const int64_t tokens = layout_.most_tokens(job_.settings.job.eval_rows_per_micro_batch, longest);
    const double of_rank = static_cast<double>(ceil_div(workload.batch_rows, layout_.data)) * workload.mean_row;
    cost = cost + cost_of([&] { reward_model_->rehearse(); }) * (of_rank / static_cast<double>(tokens));
  }
  if (!learner_) return cost;
  const int passes = scores_before_updates(online, *objective_) + objective_->needs_reference();
  if (passes > 0) cost = cost + read(objective_->reading()) * passes;
  const int64_t mini_batch = online.mini_batch(workload.batch_rows, 0).size();
  // Long prompts need less memory than long answers do, but they leave other gaps.
  const Rows prompted =
      worst_micro_batches(most_rows_of_rank(job_, layout_, mini_batch), workload.longest_text - workload.new_tokens);
  learner_->update(*objective_, prompted.batch, RandomStream(0), 0);
  return cost + update(mini_batch) * static_cast<double>(online.epochs * online.updates_in_epoch(workload.batch_rows));
}

void Rehearsal::begin(const runtime::Layout& layout) {
  layout_ = layout;
  device_.pool().forget_peaks();
}

Usage Rehearsal::usage_with(const Cost& step) {
  const MemoryPool& pool = device_.pool();
  Usage usage = at_rest_;
  usage.peak = pool.peak_bytes();
  usage.reserve = pool.reach_bytes() + room_for_gaps(pool.reach_bytes() - pool.live_bytes());
  usage.pinned = device_.pool(Memory::kPinned).reach_bytes();
  usage.largest_collective = backend().largest_collective_bytes();
  usage.step_seconds = step.seconds;
  usage.tensor_traffic = step.tensor;
  usage.data_traffic = step.data;
  return usage;
}

Usage Rehearsal::run_sampling(const runtime::Layout& layout) {
  begin(layout);
  return usage_with(sample());
}

Usage Rehearsal::run(const runtime::Layout& layout) {
  begin(layout);
  const JobSettings& settings = job_.settings.job;
  if (job_.reference) {
    load::LoadedModel reference(place_, *job_.reference);
    BatchRunner(place_, settings, reference).read(worst_micro_batches(settings.rows_per_micro_batch).batch, {});
  }
  const Cost step = settings.online ? take_round()
                    : learner_      ? update(job_.workload.batch_rows)
                                    : read(objective_->reading());
  if (learner_ && job_.settings.evaluates()) {
    JobSettings evaluation = settings;
    evaluation.rows_per_micro_batch = micro_batch_limit(job_, settings.eval_rows_per_micro_batch);
    BatchRunner(place_, evaluation, model())
        .read(worst_micro_batches(evaluation.rows_per_micro_batch).batch, objective_->reading());
    if (!settings.online)
      rehearse_sample_answers(place_, job_.settings, model(), job_.workload.held_out_rows, job_.workload.longest_text);
  }
  return usage_with(step);
}

}  // namespace preftune::train
