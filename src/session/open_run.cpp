#include "session/open_run.h"

#include <ctime>
#include <utility>

#include "base/number_text.h"
#include "output/saving.h"
#include "rl/sample_metrics.h"
#include "text/template_clock.h"
#include "train/steps.h"

namespace preftune::session {
namespace {

// Also makes the run's start the time that chat templates see.
output::TrainState starting_state(const parallel::World& world, const output::OutputFolder& folder) {
  const checkpoint::Checkpoint* resumed = folder.resumed();
  output::TrainState state{.started = std::time(nullptr)};
  world.run_and_agree([&] {
    if (resumed != nullptr) state = output::TrainState::of(*resumed);
  });
  state.started = world.all().max(state.started);
  text::pin_template_time(state.started);
  // The same checkpoint may also be resumed in a copy of the folder, so no two jobs share an id.
  state.run_id = output::agree_on_checkpoint_id(world);
  return state;
}

int64_t choose_batch_size(const parallel::World& world, const job::TrainSettings& settings,
                          const checkpoint::Checkpoint* resumed) {
  int64_t rows = 0;
  world.run_and_agree([&] {
    const bool inherits = resumed != nullptr && !settings.global_batch_size;
    rows = inherits ? output::global_batch_size_of(*resumed) : settings.batch_size_on(world.size());
  });
  return rows;
}

objectives::ObjectiveSettings choose_objective(const job::TrainSettings& settings,
                                               const checkpoint::Checkpoint* resumed) {
  objectives::ObjectiveSettings objective = settings.job.objective;
  if (resumed != nullptr && !settings.gives_kl_correction) {
    const hf::RunIdentity then = hf::RunIdentity::of_notes(resumed->state().notes);
    objective.grpo.use_bias_correction_kl =
        then.has(output::kKlCorrectionEntry) && then.text(output::kKlCorrectionEntry) == "true";
  }
  return objective;
}

// A resumed run keeps its loss. Release 0.1.0 recorded no default, and had 0.001 whatever config.json said.
void keep_router_loss(const job::JobSettings& settings, const checkpoint::Checkpoint& resumed, spec::ModelSpec& model) {
  if (objectives::objective_kind(settings.objective.name).router_loss != objectives::RouterLoss::kAlways) return;
  const hf::RunIdentity then = hf::RunIdentity::of_notes(resumed.state().notes);
  model.router_aux_loss_coef = exact_number<double>(then.text(output::kRouterLossEntry)).value_or(0.001);
}

std::pair<datasets::JobRows, data::RowOrder> read_rows(Session& session, const job::TrainSettings& settings,
                                                       const objectives::ObjectiveSettings& objective,
                                                       int64_t batch_size) {
  const parallel::World& world = session.world();
  const Timers::Phase phase(&world.timers(), "rows");
  datasets::JobRows rows(world, settings, session.models().policy, *objectives::make_objective(objective), batch_size);
  data::RowOrder order = datasets::order_of(world, settings, rows.training, batch_size);
  return {std::move(rows), std::move(order)};
}

void check_spares_inputs(const output::OutputFolder& folder, const job::JobSettings& settings,
                         const job::Models& models) {
  folder.check_spares(job::files_named_by(settings));
  if (models.reference) folder.check_spares(job::inputs_of(*models.reference));
  if (models.reward_model) folder.check_spares(job::inputs_of(*models.reward_model));
  if (models.teacher) folder.check_spares(job::inputs_of(models.teacher->source));
}

void check_best_model(const train::Run& run, const job::TrainSettings& settings, const load::ModelSource& policy) {
  const bool has_router_loss = settings.job.router_loss_coefficient(policy.config) > 0;
  objectives::Metrics keys =
      train::evaluation_keys(run.objective, has_router_loss, run.rows.held_out.value().take_all());
  if (const std::optional<job::OnlineSettings>& online = settings.job.online) {
    for (const std::string& name : rl::pass_metric_names(online->pass)) keys["eval_" + name];
  }
  run.best.check_is_among(keys);
  if (run.kept_step()) run.best.find_checkpoint(settings.run.output_dir);
}

// A resume keeps its run's batch, and so its record keeps the settings that gave that batch, where this job's differ.
std::optional<std::string> other_batch_factors(const checkpoint::Checkpoint* resumed, const hf::RunIdentity& now) {
  if (resumed == nullptr || !now.has(output::kBatchFactorsEntry)) return std::nullopt;
  const std::string then = hf::RunIdentity::of_notes(resumed->state().notes).text(output::kBatchFactorsEntry);
  return then.empty() || then == now.text(output::kBatchFactorsEntry) ? std::nullopt : std::optional(then);
}

}  // namespace

train::Run open_run(Session& session, const job::TrainSettings& settings) {
  const parallel::World& world = session.world();
  job::Models& models = session.models();
  auto folder = std::make_unique<output::OutputFolder>(world, settings, job::inputs_of(models.policy));
  const checkpoint::Checkpoint* resumed = folder->resumed();
  const output::TrainState state = starting_state(world, *folder);
  const objectives::ObjectiveSettings objective = choose_objective(settings, resumed);
  if (resumed != nullptr) keep_router_loss(settings.job, *resumed, models.policy.config);
  const int64_t batch_size = choose_batch_size(world, settings, resumed);
  auto [rows, order] = read_rows(session, settings, objective, batch_size);
  session.open_other_models(settings.job);

  const job::Intervals intervals(settings, order.steps_per_epoch(), batch_size);
  const output::BestModel best(settings.best, rows.held_out_or_null(), resumed, state.best);
  train::Run run{std::move(folder), state, objective, batch_size, std::move(rows), std::move(order), intervals, best};
  const output::OpenedJob job{settings, models, run.rows, batch_size, intervals.total_steps(), session.precision(),
                              objective};
  run.identity = output::identify(world, job);
  const std::optional<std::string> factors = other_batch_factors(resumed, run.identity);
  world.run_and_agree([&] {
    // On other ranks, they may come to the same batch.
    if (factors && settings.batch_size_on(world.size()) == batch_size)
      run.identity.entries[output::kBatchFactorsEntry] = *factors;
    const output::EarlierRun earlier{resumed, state, run.folder->finished(), run.folder->earlier_recipe(),
                                     best.out_of_patience()};
    run.continuation = output::continue_run(earlier, job, run.identity);
  });
  if (factors) run.identity.entries[output::kBatchFactorsEntry] = *factors;
  run.state.history = run.continuation.history;
  if (!run.continuation.keeps_objective) run.state.unlogged = {};
  if (!run.continuation.keeps_scores) run.best.forget();

  world.on_first_rank([&] { check_spares_inputs(*run.folder, settings.job, models); });
  if (settings.best.in_use() && !run.continuation.is_done)
    world.run_and_agree([&] { check_best_model(run, settings, models.policy); });
  return run;
}

}  // namespace preftune::session
