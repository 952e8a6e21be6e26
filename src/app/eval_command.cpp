#include "app/commands.h"
#include "app/read_settings.h"
#include "base/log.h"
#include "base/output.h"
#include "datasets/job_rows.h"
#include "datasets/load_dataset.h"
#include "hf/model_record.h"
#include "objectives/rollout.h"
#include "output/identify.h"
#include "report/answers_file.h"
#include "report/metrics_log.h"
#include "rl/no_rewards.h"
#include "rl/rollouts.h"
#include "rl/sample_metrics.h"
#include "session/session.h"
#include "train/reference.h"
#include "train/steps.h"

namespace preftune::app {
namespace {

// A tuned model comes with neither its reference nor its value head, so there is no KL and no loss.
rl::HeldOutRollouts evaluate_samples(session::Session& session, const job::JobSettings& settings,
                                     train::FrozenModel& policy, const data::StoredRows& rows) {
  const parallel::World& world = session.world();
  data::Dataset prompts = rows.take_all();
  rl::TextRewards rewards(session.runtime(), settings, session.models(), prompts.rows.front(),
                          rows.summary().longest_row);
  const rl::RolloutSettings sampling = rl::RolloutSettings::of(world, session.models().policy, settings);
  rl::Rollouts rollouts(session.runtime().place(), policy.model, sampling, rewards);
  rl::HeldOutRollouts sampled;
  try {
    sampled = rollouts.of_held_out(data::batch_of(prompts.rows));
    rewards.finish();
  } catch (const train::RewardError& failure) {
    world.run_and_agree([&] { throw InputError("{}", failure.what()); });
  }
  sampled.metrics.merge(objectives::rollout_metrics(data::batch_of(sampled.rows)));
  rl::add_logged_metrics(sampled.metrics, data::batch_of(sampled.rows));
  return sampled;
}

// The divergence from the teacher, on the samples that an evaluation in training would draw.
rl::HeldOutRollouts evaluate_student(session::Session& session, const job::JobSettings& settings,
                                     objectives::Objective& objective, train::FrozenModel& student,
                                     const data::StoredRows& rows) {
  const std::unique_ptr<train::FrozenModel> teacher = session.load_teacher(student.runner);
  data::Dataset prompts = rows.take_all();
  rl::NoRewards rewards;
  rl::Rollouts rollouts(session.runtime().place(), student.model,
                        rl::RolloutSettings::of(session.world(), session.models().policy, settings), rewards);
  rl::HeldOutRollouts sampled = rollouts.of_held_out(data::batch_of(prompts.rows));
  sampled.metrics.merge(student.runner.evaluate(objective, data::batch_of(sampled.rows)));
  sampled.metrics.merge(objectives::length_metrics(data::batch_of(sampled.rows)));
  return sampled;
}

// An adapter's base is its reference, unless its run had another one, or began with an adapter that it trained further.
void check_has_reference(const load::ModelSource& source, const std::string& objective) {
  const hf::RunIdentity& origin = source.adapter_origin;
  if (source.loaded_adapter && origin.text(hf::kReferenceModel).empty() &&
      origin.text(std::string(hf::kReferenceModel) + hf::kSampleOf).empty() &&
      origin.text(std::string(hf::kBaseModel) + hf::kAdapterOf).empty()) {
    return;
  }
  throw InputError(
      "{} compares a model with its reference, and none is named. Set ref_model_name_or_path to the reference that "
      "training used, which by default is the model that it started from.",
      objective);
}

// The entries of a run's reference. If it had none of its own, they are those of the model that it started from.
hf::RunIdentity reference_of(const hf::RunIdentity& run) {
  const std::string role = run.text(hf::kReferenceModel).empty() ? hf::kBaseModel : hf::kReferenceModel;
  hf::RunIdentity reference;
  for (const auto& [name, value] : run.entries) {
    if (name.starts_with(role)) reference.entries[hf::kReferenceModel + name.substr(role.size())] = value;
  }
  return reference;
}

// Collective. Another reference may be meant, but its figures are then not those of the run. With another objective
// they never are.
void warn_of_another_reference(const parallel::World& world, job::Models& models, const std::string& objective) {
  hf::RunIdentity run;
  world.on_first_rank([&] {
    const load::ModelSource& policy = models.policy;
    run = policy.loaded_adapter
              ? policy.adapter_origin
              : policy.checkpoint_run.value_or(hf::ModelRecord::in(policy.folder).value_or(hf::ModelRecord{}).identity);
  });
  if (world.all().broadcast_text(run.text("objective")) != objective) return;
  load::ModelSource& reference = models.reference.value();
  hf::RunIdentity now;
  output::add_model(world, now, hf::kReferenceModel, &reference);
  const std::vector<hf::IdentityChange> changes = reference_of(run).changes_to(now);
  if (changes.empty()) return;
  log_warning(
      "{} is not the reference of the model's run, so the figures differ from that run's. It was trained with {}.",
      reference.name, hf::describe(changes));
}

class WithoutAdapter final : public TensorSource {
 public:
  explicit WithoutAdapter(load::StartingWeights& weights) : weights_(weights) {}
  void read(const TensorInfo& tensor, const Box& box, const Tensor& to) override {
    weights_.read_without_adapter(tensor, box, to);
  }

 private:
  load::StartingWeights& weights_;
};

void reload(const parallel::World& world, load::LoadedModel& model, TensorSource& weights) {
  world.run_and_agree([&] { model.parameters.load_frozen(weights); });
  model.parameters.all_gather_params();
}

objectives::Metrics evaluate_rows(session::Session& session, objectives::Objective& objective,
                                  train::FrozenModel& policy, data::StoredRows& rows) {
  if (objective.needs_reference()) {
    job::Models& models = session.models();
    WithoutAdapter base(*models.policy.weights);
    if (!models.reference) reload(session.world(), policy.model, base);
    train::score_reference(session.runtime(), policy.runner.settings(), models.reference, policy.model,
                           train::unscored(train::in_batches(rows, rows.size())), nullptr);
    if (!models.reference) reload(session.world(), policy.model, *models.policy.weights);
  }
  data::Dataset dataset = rows.take_all();
  return policy.runner.evaluate(objective, data::batch_of(dataset.rows));
}

}  // namespace

void run_eval(const parallel::World& world, const cli::Options& options) {
  job::JobSettings settings;
  world.run_and_agree([&] {
    settings = job_settings(options);
    if (settings.data.held_out.empty() && settings.data.training.empty()) options.required("dataset_name");
    if (options.given("resume_from_checkpoint")) {
      log_warning("resume_from_checkpoint is for training; this evaluates {}.", settings.model.name_or_path);
    }
  });
  std::optional<report::AnswersFile> answers;  // On the first rank.
  if (options.given("answers_file")) world.on_first_rank([&] { answers.emplace(options.text("answers_file")); });
  const std::unique_ptr<objectives::Objective> objective = objectives::make_objective(settings.objective);
  session::Session session(world, settings.runtime, settings.model);
  session.open_other_models(settings);
  const load::ModelSource& source = session.models().policy;
  if (!settings.online && objective->needs_reference() && !session.models().reference)
    world.run_and_agree([&] { check_has_reference(source, settings.objective.name); });
  data::StoredRows rows = datasets::load_dataset(
      world, source, settings.data, settings.data.has_held_out() ? data::Part::kHeldOut : data::Part::kTraining);
  if (datasets::needs_mismatched_rows(*objective, settings.data))
    datasets::add_mismatched_rows(world, rows, settings.data, rows.size());

  if (!settings.online && objective->needs_reference() && session.models().reference)
    warn_of_another_reference(world, session.models(), settings.objective.name);
  session.start(settings, plan::Workload::of(rows, nullptr, rows.size()));
  train::FrozenModel policy = session.load_frozen_policy(settings.micro_batches(source.config));
  session.runtime().announce();

  rl::HeldOutRollouts sampled;
  if (settings.online) {
    sampled = settings.teacher ? evaluate_student(session, settings, *objective, policy, rows)
                               : evaluate_samples(session, settings, policy, rows);
  }
  const train::Evaluation evaluation(settings.online ? sampled.metrics
                                                     : evaluate_rows(session, *objective, policy, rows));
  if (world.is_first()) print_result(report::metrics_json(evaluation.metrics));
  world.on_first_rank([&] {
    if (answers) answers->write(source.encoder->tokenizer(), sampled.rows, sampled.greedy, !settings.teacher);
  });
  world.run_and_agree([&] {
    if (!evaluation.has_diverged) return;
    throw Error("the loss of {} is not finite. Its training has diverged, or it needs a wider precision.", source.name);
  });
}

}  // namespace preftune::app
