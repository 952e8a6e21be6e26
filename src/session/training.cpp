#include "session/training.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "base/error.h"
#include "base/timer.h"
#include "base/words.h"
#include "hub/commits.h"
#include "output/disk_room.h"
#include "output/saving.h"
#include "rl/no_rewards.h"
#include "rl/online_steps.h"
#include "session/open_run.h"
#include "train/reference.h"
#include "train/trainer.h"

namespace preftune::session {
namespace {

std::string as_comments(const std::string& text) {
  std::string comments;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) comments += "# " + line + "\n";
  return comments;
}

// A started session with its run and its learner. Each method is one stage of run_training(), and is collective.
class TrainingJob {
 public:
  TrainingJob(Session& session, const job::TrainSettings& settings, train::Run& run)
      : session_(session),
        world_(session.world()),
        policy_(session.models().policy),
        settings_(settings),
        run_(run),
        planned_bytes_(session.runtime().device().pool().reserved_bytes()),
        objective_(objectives::make_objective(run.objective)),
        learner_(session.runtime().place(), load::Blueprint(policy_), settings.optimizer,
                 settings.job.micro_batches(policy_.config), settings.job.keeps_reference_weights()) {}

  void load() {
    const params::Parameters& parameters = learner_.model.parameters;
    const job::RunSettings& run = settings_.run;
    const int64_t model =
        run.saves_final_model ? output::model_bytes(parameters, policy_, output::widest_save_dtype(run)) : 0;
    output::check_disk_room(
        world_, settings_, run_.intervals, *run_.folder,
        {.checkpoint = output::checkpoint_bytes(parameters, policy_.files, run.saves_only_model), .model = model});
    learner_.model.decoder.reserve_positions(session_.chosen().positions);
    learner_.model.load(session_.runtime(), policy_, resumed_weights().get());
    final_model_.emplace(session_.runtime(), run, policy_, parameters, run_.identity, run_.card);
    settings_.job.online ? make_online_steps() : make_offline_steps();
    if (const checkpoint::Checkpoint* resumed = run_.folder->resumed())
      world_.run_and_agree([&] { restore(*resumed); });
    prepare_saving();
  }

  void announce() const {
    const runtime::Runtime& runtime = session_.runtime();
    runtime.announce();
    log_info("memory     {} of {} reserved on each rank", format_bytes(runtime.device().pool().reserved_bytes()),
             format_bytes(runtime.machine().memory));
    const job::JobSettings& job = settings_.job;
    const int64_t steps = run_.intervals.total_steps();
    const std::string step = job.packing ? "up to " + counted(run_.batch_size * job.data.limits.row, "token")
                                         : counted(run_.batch_size, job.online ? "sample" : "row");
    log_info("training   {}: {} of {} (to epoch {:.3g}), into {}", job.objective.name, counted(steps, "step"), step,
             run_.intervals.epoch_at(steps), settings_.run.output_dir.string());
    if (job.router_aux_loss_coef > 0 && job.router_loss_coefficient(policy_.config) == 0)
      log_warning("router_aux_loss_coef has no effect, because the model has no experts.");
    if (run_.folder->resumed() == nullptr) return;
    log_info("resuming   {}", run_.folder->resumed()->folder().string());
    if (const std::string& then = run_.state.libraries; !then.empty() && then != runtime.machine().libraries)
      log_info("           it was computed with {}, so the results from here agree only to rounding", then);
  }

  // The output folder must be open. `peak_flops` is the ranks' mean.
  void train(double peak_flops) {
    const runtime::Runtime& runtime = session_.runtime();
    const output::OutputFolder& folder = *run_.folder;
    run_.state.set_placement(runtime.machine(), runtime.layout());
    report::Reporter reporter(runtime, settings_.run, folder, run_.state, peak_flops, planned_bytes_,
                              {policy_.encoder->tokenizer(), settings_.eval_samples, !settings_.job.teacher});
    report::Profiler profiler(runtime, settings_.run, folder, peak_flops);
    train::StopRequests stop_requests(world_, settings_.run);
    const train::RunServices services{*final_model_, *checkpointer_, reporter, profiler, stop_requests};
    const auto conclude = [&](report::RunEnd end) {
      profiler.conclude(end);
      reporter.close_trackers(end);
    };
    try {
      if (precomputes_reference()) precompute_reference(services);
      train::Trainer(world_, settings_, run_, learner_, *steps_, services).train();
    } catch (const parallel::SharedFailure& end) {
      conclude(end.is_error() ? report::RunEnd::kFailed : report::RunEnd::kStopped);
      // A job that will be requeued leaves the run that it replaces set aside.
      world_.on_first_rank([&] {
        if (end.status != train::kRunAgainStatus && folder.abandon()) reporter.rewrite_events(settings_.run);
      });
      throw;
    }
    conclude(report::RunEnd::kFinished);
  }

 private:
  bool precomputes_reference() const { return objective_->needs_reference() && !settings_.job.online; }

  std::vector<data::StoredRows*> scored_datasets() const {
    return precomputes_reference() ? run_.rows.all() : std::vector<data::StoredRows*>{};
  }

  // Null for a fresh start.
  std::unique_ptr<TensorSource> resumed_weights() const {
    std::unique_ptr<TensorSource> weights;
    if (const checkpoint::Checkpoint* resumed = run_.folder->resumed())
      world_.run_and_agree([&] { weights = output::trained_weights(*resumed); });
    return weights;
  }

  void make_offline_steps() {
    train::EvalSampling sampling;
    if (run_.rows.held_out && policy_.config.has_token_head && settings_.eval_samples > 0) {
      sampling.generation =
          job::generation_for(world_, policy_, train::EvalSampling::greedy(settings_.eval_max_new_tokens));
      sampling.prompts = train::eval_prompts(*run_.rows.held_out, *policy_.encoder, settings_.eval_samples);
    }
    steps_ = std::make_unique<train::OfflineSteps>(session_.runtime().place(), learner_, *objective_,
                                                   settings_.job.model.seed, std::move(sampling));
  }

  void make_online_steps() {
    const job::JobSettings& job = settings_.job;
    const plan::Workload prompts = plan::Workload::of(run_.rows.training, run_.rows.held_out_or_null(), 1);
    if (job.teacher) {
      teacher_ = session_.load_teacher(learner_.runner);
      rewards_ = std::make_unique<rl::NoRewards>();
    } else {
      rewards_ = std::make_unique<rl::TextRewards>(
          session_.runtime(), job, session_.models(), run_.rows.training.store->row(0), prompts.longest_row, [this] {
            return rl::TrainerState{run_.state.step, run_.intervals.total_steps(),
                                    run_.intervals.epoch_at(run_.state.step), run_.state.tokens};
          });
    }
    rl::RolloutSettings sampling = rl::RolloutSettings::of(world_, policy_, job);
    sampling.rounds = job.online->sampling_rounds;
    sampling.further_prompts = &run_.rows.training;
    steps_ = std::make_unique<rl::OnlineSteps>(session_.runtime().place(), learner_,
                                               dynamic_cast<objectives::OnlineObjective&>(*objective_),
                                               rl::OnlineStepSettings::of(job), sampling, *rewards_);
    if (objective_->needs_reference())
      log_info("reference  the model{}, as it was before step 1", policy_.adapter ? " with its adapter" : "");
  }

  // Does not communicate.
  void restore(const checkpoint::Checkpoint& checkpoint) {
    const output::TrainState& state = run_.state;
    if (run_.continuation.keeps_moments) {
      output::read_moments(checkpoint, learner_.optimizer.moments());
      learner_.optimizer.set_updates(state.updates);
    }
    if (learner_.loss_scale.dynamic && state.loss_scale) {
      learner_.loss_scale.value = state.loss_scale->value;
      learner_.loss_scale.clean_updates = state.loss_scale->clean_updates;
    }
    if (run_.continuation.keeps_reference) train::read_reference_scores(checkpoint, scored_datasets());
    steps_->restore(state.objective);
  }

  void prepare_saving() {
    const job::RunSettings& run = settings_.run;
    checkpointer_.emplace(session_.runtime(), run, *run_.folder, learner_.trained(), *final_model_,
                          settings_.job.runtime.collective_timeout,
                          [datasets = scored_datasets()](checkpoint::ShardWriter& shard) {
                            train::write_reference_scores(shard, datasets);
                          });
    if (run_.folder->continues_own_run()) checkpointer_->continue_from(*run_.folder->resumed(), run_.kept_step());
    // A save at the end, or at a stop, has no training to go on beside it.
    const bool saves_midway =
        run_.intervals.times_due(run.saving, run_.state.step) > 1 || run.save_minutes || settings_.best.load_at_end;
    if (!run.may_save_in_background() || !(saves_midway || run.save_in_background.has_value())) return;
    if (session_.snapshot_fits() && checkpointer_->take_snapshot_memory()) return;
    const std::string lack = fmt::format("host memory has no room for a snapshot of {} a rank",
                                         format_bytes(session_.chosen().usage.snapshot));
    world_.run_and_agree([&] {
      if (run.save_in_background.has_value())
        throw InputError("save_in_background is true, but {}. Ask for more memory, or set it to auto.", lack);
    });
    log_info("saving     holds training up, because {}", lack);
  }

  // The rest of this epoch and all of the next hold every row that the run will visit.
  std::vector<train::StoredBatch> batches_to_come() const {
    const int64_t epoch = run_.order.steps_per_epoch();
    const int64_t last = std::min(run_.intervals.total_steps(), round_up(run_.state.step, epoch) + epoch);
    std::vector<train::StoredBatch> batches;
    for (int64_t step = run_.state.step + 1; step <= last; ++step)
      batches.push_back({&run_.rows.training, run_.order.batch(step)});
    if (run_.rows.held_out)
      std::ranges::move(train::in_batches(*run_.rows.held_out, run_.batch_size), std::back_inserter(batches));
    return batches;
  }

  void precompute_reference(const train::RunServices& services) {
    const Stopwatch stopwatch;
    output::Notes identity = run_.identity.entries;
    std::erase_if(identity, [](const auto& entry) { return !output::decides_reference(entry.first); });
    const train::ReferenceProgress kept(world_, run_.folder->reference_scores(), identity, scored_datasets());
    // A requeued job that has no checkpoint yet still has overwrite_output_dir, and must not score from the start each
    // time.
    if (!settings_.run.resume_from_checkpoint.empty() || settings_.run.overwrite_output_dir) kept.restore();
    const std::vector<train::StoredBatch> batches = train::unscored(batches_to_come());
    if (batches.empty()) return;

    // The reference is the starting weights. A resumed run loads those in place of its own, to hold no second model.
    const std::optional<load::ModelSource>& separate = session_.models().reference;
    const std::unique_ptr<TensorSource> resumed = separate ? nullptr : resumed_weights();
    if (resumed) learner_.model.load_trained(world_, *policy_.weights);
    train::score_reference(
        session_.runtime(), learner_.runner.settings(), separate, learner_.model, batches, [&](int64_t done) {
          const std::optional<train::Stop> stop = services.stop_requests.check(/*seconds_to_save=*/0);
          if (stop || run_.intervals.is_due(settings_.run.saving, done) || checkpointer_->clock_is_due()) kept.save();
          if (stop) stop->leave();
        });
    if (resumed) learner_.model.load_trained(world_, *resumed);
    services.reporter.add_reference_seconds(stopwatch.seconds());
  }

  Session& session_;
  const parallel::World& world_;
  const load::ModelSource& policy_;
  const job::TrainSettings& settings_;
  train::Run& run_;
  int64_t planned_bytes_;  // Read before the learner can make the pool grow.
  std::unique_ptr<objectives::Objective> objective_;
  train::Learner learner_;
  std::optional<output::FinalModel> final_model_;
  std::unique_ptr<train::FrozenModel> teacher_;
  std::unique_ptr<rl::Rewards> rewards_;
  std::unique_ptr<train::Steps> steps_;
  std::optional<output::Checkpointer> checkpointer_;  // Last, because its thread reads the other members.
};

hf::ModelCard card_of(const job::JobSettings& settings, const load::ModelSource& policy, const std::string& recipe) {
  const auto source = [](const char* kind, const std::string& name) {
    return hf::ModelCard::Source::named(name, hub::hub_commits().has_used(fmt::format("{}/{}", kind, name)));
  };
  hf::ModelCard card{.objective = settings.objective.name, .base = source("models", policy.name), .recipe = recipe};
  for (const data::DataSource& rows : settings.data.training) card.datasets.push_back(source("datasets", rows.name));
  return card;
}

void announce_result(const parallel::World& world, const std::string& folder) {
  world.on_first_rank([&] {
    const objectives::Metrics results = hf::ModelRecord::in(folder).value_or(hf::ModelRecord{}).card.results;
    const bool is_evaluation =
        std::ranges::any_of(results, [](const auto& one) { return one.first.starts_with("eval_"); });
    const std::string prefix = is_evaluation ? "eval_" : "";
    if (!results.contains(prefix + "loss") && !results.contains(prefix + "reward_std")) return;
    log_info("result     {} at step {:.0f}: {}", is_evaluation ? "eval set" : "training", results.at("step"),
             report::headline(results, prefix));
  });
}

// On a CPU this runs a benchmark, so it must not overlap a step.
double mean_peak_flops(const runtime::Runtime& runtime) {
  double flops = 0;
  runtime.world().run_and_agree([&] { flops = runtime.peak_flops() / runtime.world().size(); });
  runtime.world().all().sum(std::span(&flops, 1));
  return flops;
}

}  // namespace

void run_training(Session& session, const job::TrainSettings& settings,
                  const std::function<RecipeTexts(const train::Run&)>& recipe_of) {
  const parallel::World& world = session.world();
  const std::string folder = settings.run.output_dir.string();
  train::Run run = open_run(session, settings);
  if (run.continuation.is_done) {
    world.on_first_rank([&] {
      run.folder->tidy();
      if (const std::vector<std::string> added = hf::find_model_files(folder).foreign; !added.empty())
        log_warning("{} also holds files that the run did not write, and that a loader takes as part of its model: {}.",
                    folder, fmt::join(added, ", "));
    });
    announce_result(world, folder);
    log_info("done: {} holds this run's result already", folder);
    return;
  }
  session.start(settings.job, plan::Workload::of(run.rows.training, run.rows.held_out_or_null(), run.order.most_rows()),
                plan::Training::of(settings), run.state.layout_on(session.machine()));

  std::optional<parallel::World::Phase> loading(std::in_place, world, "loading the model", "loading");
  if (settings.run.profiled_steps > 0) session.runtime().device().meter()->time_operations();
  const RecipeTexts recipe = recipe_of(run);
  run.card = card_of(settings.job, session.models().policy, recipe.for_card);
  TrainingJob job(session, settings, run);
  job.load();
  const double peak_flops = mean_peak_flops(session.runtime());
  loading.reset();

  job.announce();
  run.folder->open(run.state, as_comments(run.state.history) + recipe.whole);
  job.train(peak_flops);
  announce_result(world, folder);
  if (settings.run.saves_final_model) {
    log_info("done: the tuned {} is in {}", session.models().policy.adapter ? "adapter" : "model", folder);
  } else {
    log_info("done: {} has no final model, since save_final_model is false", folder);
  }
}

}  // namespace preftune::session
