#include "output/checkpointer.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "io/file.h"
#include "output/saving.h"

namespace preftune::output {
namespace {

// What one node writes to a busy shared file system.
constexpr double kGuessedBytesPerSecond = 250e6;
// A flush shows no progress until it returns.
constexpr double kTimeoutsOfPatience = 10;

}  // namespace

Checkpointer::Checkpointer(const runtime::Runtime& runtime, const job::RunSettings& settings,
                           const OutputFolder& output, const TrainedTensors& trained, const FinalModel& model,
                           double collective_timeout, std::function<void(checkpoint::ShardWriter&)> write_constants)
    : world_(runtime.world()),
      place_(runtime.place()),
      settings_(settings),
      output_(output),
      trained_(trained),
      model_(model),
      write_constants_(world_.is_first() ? std::move(write_constants) : [](checkpoint::ShardWriter&) {}),
      guessed_seconds_(static_cast<double>(checkpoint_bytes(trained.parameters, model.files())) / world_.nodes() /
                       kGuessedBytesPerSecond),
      writer_(kTimeoutsOfPatience * collective_timeout) {}

bool Checkpointer::take_snapshot_memory() {
  world_.run_and_agree([&] {
    try {
      snapshot_.emplace(trained_.without_moments_if(settings_.saves_only_model), place_);
    } catch (const Error&) {
      snapshot_.reset();
    }
  });
  if (world_.all().max(snapshot_ ? 0 : 1) > 0) snapshot_.reset();
  return snapshot_.has_value();
}

void Checkpointer::continue_from(const checkpoint::Checkpoint& resumed, std::optional<int64_t> best) {
  newest_ = {.step = resumed.state().step, .best = best, .has_moments = has_moments(resumed)};
}

void Checkpointer::save(const TrainState& progress, std::optional<int64_t> best, bool to_resume) {
  const bool only_model = settings_.saves_only_model && !to_resume;
  const bool in_background = snapshot_ && only_model == settings_.saves_only_model;
  checkpoint::CheckpointState state = model_.checkpoint_state(progress.step);
  state.notes.merge(progress.notes());
  const std::filesystem::path folder = output_.checkpoint(state.step);
  const parallel::World::Phase phase(world_, "saving " + folder.filename().string());
  const Stopwatch stalled;
  finish_save();
  if (!in_background) finish();  // Old checkpoints are removed first, to free the disk.
  since_start_ = since_due_ = {};
  const Saved saved{.step = state.step, .best = best, .has_moments = !only_model};
  if (in_background) {
    start_in_background(std::move(state));
  } else {
    state.model_files = model_.files();
    world_.on_first_rank([&] { output_.prepare_to_save(state.step); });
    save_checkpoint(world_, folder, state, [&](checkpoint::ShardWriter& shard) {
      stream_trained(shard, trained_.without_moments_if(only_model), place_);
      write_constants_(shard);
    });
    longest_seconds_ = std::max(longest_seconds_, since_start_.seconds());
    world_.on_first_rank([&] { log_info("saved {} in {:.1f} s", folder.string(), since_start_.seconds()); });
  }
  newest_ = saved;
  stalled_seconds_ = stalled.seconds();
}

// It makes no call to the file system, where even a new folder can take seconds.
void Checkpointer::start_in_background(checkpoint::CheckpointState state) {
  checkpoint::ShardOrder order{output_.checkpoint(state.step), agree_on_checkpoint_id(world_), world_.rank(),
                               world_.size()};
  world_.run_and_agree([&] {
    order.fill = [write_state = snapshot_->take(), this](checkpoint::ShardWriter& shard) {
      write_state(shard);
      write_constants_(shard);
    };
  });
  order.commit = [this, folder = order.folder, id = order.id,
                  state = std::move(state)](const std::vector<std::string>& entries) mutable {
    state.model_files = model_.files();
    output_.prepare_to_save(state.step);
    checkpoint::commit_checkpoint(folder, id, state, entries);
    written_seconds_ = since_start_.seconds();
  };
  in_flight_ = checkpoint::staging_folder(order.folder, order.id);
  writer_.save(std::move(order));
}

void Checkpointer::after_step(bool was_sound) {
  if (newest_ && was_sound) newest_->is_proven = true;
  const auto worst =
      static_cast<checkpoint::BackgroundWriter::Status>(world_.all().max(static_cast<int64_t>(writer_.status())));
  if (worst == checkpoint::BackgroundWriter::Status::kFailed) fail_if_any_has();
  if (worst == checkpoint::BackgroundWriter::Status::kIdle && in_flight_) conclude();
  prune_if_proven();
}

bool Checkpointer::clock_is_due() {
  if (!settings_.save_minutes || in_flight_) return false;
  if (world_.all().max(since_due_.seconds() >= 60 * *settings_.save_minutes ? 1 : 0) == 0) return false;
  since_due_ = {};
  return true;
}

void Checkpointer::finish_save() {
  if (!in_flight_) return;
  const parallel::World::Phase phase(world_, "waiting for " + output_.checkpoint(newest_->step).filename().string());
  std::string entry;
  world_.run_and_agree([&] { entry = writer_.wait_for_shard(); });
  fail_if_any_has();
  std::vector<std::string> entries = world_.all().all_gather_text(entry);
  if (world_.is_first()) writer_.supply(std::move(entries));
  world_.run_and_agree([&] { writer_.wait(); });
  fail_if_any_has();
  conclude();
  prune_if_proven();
}

void Checkpointer::conclude() {
  in_flight_.reset();
  longest_seconds_ = std::max(longest_seconds_, written_seconds_);
  world_.on_first_rank([&] {
    log_info("saved {} in {:.1f} s, in the background; training stalled for {:.3g} s",
             output_.checkpoint(newest_->step).string(), written_seconds_, stalled_seconds_);
  });
}

void Checkpointer::prune_if_proven() {
  if (in_flight_ || !newest_ || !newest_->is_proven || std::exchange(newest_->has_displaced, true)) return;
  const bool replaces = output_.is_replacing() && newest_->step > 0 && std::exchange(is_replacing_, false);
  if (!world_.is_first() || (!settings_.save_total_limit && !replaces)) return;
  writer_.run(settings_.output_dir, [this, replaces, best = newest_->best](const checkpoint::OnProgress& on_progress) {
    if (replaces) output_.remove_replaced_run(on_progress);
    if (settings_.save_total_limit) output_.prune(best, on_progress);
  });
}

void Checkpointer::finish() {
  finish_save();
  world_.run_and_agree([&] { writer_.wait(); });
  fail_if_any_has();
}

void Checkpointer::finish_job(bool is_sound) {
  if (newest_ && is_sound) newest_->is_proven = true;
  prune_if_proven();
  finish();
}

void Checkpointer::finish_quietly() {
  if (!in_flight_) return;
  try {
    finish();
  } catch (const parallel::SharedFailure& failure) {
    log_warning("{}", failure.what());
  }
}

void Checkpointer::fail_if_any_has() {
  if (world_.all().max(writer_.status() == checkpoint::BackgroundWriter::Status::kFailed ? 1 : 0) == 0) return;
  world_.run_and_agree([&] { writer_.abandon(); });
  world_.on_first_rank([&] {
    if (!in_flight_) return;
    writer_.run(*in_flight_, [staging = *in_flight_](const checkpoint::OnProgress&) { io::remove_path(staging); });
    writer_.wait();
  });
  in_flight_.reset();
  newest_.reset();
  world_.run_and_agree([&] { writer_.check(); });
}

double Checkpointer::seconds_to_save() const {
  const double one = longest_seconds_ > 0 ? longest_seconds_ * (settings_.saves_only_model ? 3 : 1) : guessed_seconds_;
  return in_flight_ ? 2 * std::max(one, since_start_.seconds()) : one;
}

}  // namespace preftune::output
