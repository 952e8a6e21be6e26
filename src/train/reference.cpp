#include "train/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/words.h"
#include "checkpoint/run_files.h"
#include "output/saving.h"
#include "tensor/boxes.h"
#include "train/frozen_model.h"

namespace preftune::train {
namespace {

constexpr const char* kSection = "reference";

// [rows, answers], with NaN where a row has no scores.
TensorInfo scores_tensor(const data::StoredRows& rows) {
  return {rows.summary().fingerprint, {rows.size(), rows.summary().most_answers}};
}

bool has_finite_reference(const data::Example& row) {
  return std::ranges::all_of(row.completions,
                             [](const data::Completion& one) { return std::isfinite(one.reference_logprob.value()); });
}

// Such a row would have its whole step skipped, in every epoch. A NaN can spread to the rows that are packed with its
// own, so each of those is scored again by itself.
void refuse_scores_not_finite(const parallel::World& world, const BatchRunner& runner, const data::StoredRows& stored,
                              std::vector<data::Example>& rows) {
  for (data::Example& row : rows) {
    if (!has_finite_reference(row)) runner.score({&row}, &data::Completion::reference_logprob);
    if (has_finite_reference(row)) continue;
    world.on_first_rank([&] {
      throw InputError(
          "{}: its log-probability under the reference model is not finite. Check that model's weights, try a wider "
          "precision, or remove the row.",
          stored.place(row.line));
    });
  }
}

std::string describe_reference(const load::ModelSource& reference) {
  std::string text = reference.name;
  if (is_quantised(reference.tuning.format)) text += fmt::format(" in {}", name_of(reference.tuning.format));
  if (reference.loaded_adapter) text += " with the adapter " + reference.adapter_folder.string();
  return text;
}

}  // namespace

std::vector<StoredBatch> in_batches(data::StoredRows& rows, int64_t batch_size) {
  data::RowOrder order(rows.size(), batch_size, std::nullopt);
  std::vector<StoredBatch> batches;
  for (int64_t step = 1; step <= order.steps_per_epoch(); ++step) batches.push_back({&rows, order.batch(step)});
  return batches;
}

std::vector<StoredBatch> unscored(std::vector<StoredBatch> batches) {
  for (size_t i = 0, count = batches.size(); i < count; ++i) {
    // A batch of their own, so that they are packed as they will be in the pre-pass.
    if (data::StoredRows* mismatched = batches[i].rows->mismatched.get())
      batches.push_back({mismatched, batches[i].indices});
  }
  std::map<const data::StoredRows*, std::vector<bool>> seen;
  for (StoredBatch& batch : batches) {
    std::vector<bool>& is_seen = seen.try_emplace(batch.rows, batch.rows->size()).first->second;
    std::erase_if(batch.indices, [&](int64_t index) { return is_seen[index] || batch.rows->is_scored(index); });
    for (const int64_t index : batch.indices) is_seen[index] = true;
  }
  std::erase_if(batches, [](const StoredBatch& batch) { return batch.indices.empty(); });
  return batches;
}

void score_reference(const runtime::Runtime& runtime, const job::MicroBatchSettings& settings,
                     const std::optional<load::ModelSource>& separate, load::LoadedModel& model,
                     const std::vector<StoredBatch>& batches, const std::function<void(int64_t)>& after_batch) {
  const parallel::World::Phase phase(runtime.world(), "scoring the reference", "reference");
  std::optional<FrozenModel> other;
  if (separate) other.emplace(runtime, *separate, settings);
  const int64_t total = std::ssize(batches);
  log_info("reference  {}, as loaded; scoring {}",
           separate                           ? describe_reference(*separate)
           : !model.blueprint.tuning.training ? "the adapter's base"
           : model.blueprint.tuning.lora      ? "the model with its adapter"
                                              : "the model",
           counted(total, "batch"));

  const BatchRunner runner = other ? other->runner : BatchRunner(runtime.place(), settings, model);
  Progress progress("reference", total);
  int64_t done = 0;
  for (const StoredBatch& batch : batches) {
    data::Dataset taken = batch.rows->take(batch.indices);
    runner.score(data::batch_of(taken.rows), &data::Completion::reference_logprob);
    refuse_scores_not_finite(runtime.world(), runner, *batch.rows, taken.rows);
    for (size_t i = 0; i < taken.rows.size(); ++i) batch.rows->keep_scores(batch.indices[i], taken.rows[i]);
    ++done;
    progress.update(done, fmt::format("{}/{}", done, total));
    if (after_batch) after_batch(done);
  }
}

void write_reference_scores(checkpoint::ShardWriter& shard, const std::vector<data::StoredRows*>& datasets) {
  std::set<std::string> written;  // The held-out rows may be the training rows.
  for (const data::StoredRows* dataset : datasets) {
    const TensorInfo tensor = scores_tensor(*dataset);
    if (!written.insert(tensor.name).second) continue;
    std::vector<float> scores = dataset->reference;
    scores.resize(whole(tensor).size(), std::numeric_limits<float>::quiet_NaN());
    shard.write(kSection, tensor, whole(tensor), view_of(scores).reshaped(tensor.rows(), tensor.cols()));
  }
}

void read_reference_scores(const checkpoint::Checkpoint& checkpoint, const std::vector<data::StoredRows*>& datasets) {
  for (data::StoredRows* dataset : datasets) {
    const TensorInfo tensor = scores_tensor(*dataset);
    if (std::ranges::count(checkpoint.tensors(kSection), tensor) == 0) continue;
    std::vector<float> scores(whole(tensor).size());
    checkpoint.section(kSection)->read(tensor, whole(tensor), view_of(scores).reshaped(tensor.rows(), tensor.cols()));
    dataset->reference.resize(scores.size(), std::numeric_limits<float>::quiet_NaN());
    for (size_t i = 0; i < scores.size(); ++i) {
      if (!std::isnan(scores[i])) dataset->reference[i] = scores[i];
    }
  }
}

void ReferenceProgress::save() const {
  output::save_checkpoint(world_, folder_, state_, [&](checkpoint::ShardWriter& shard) {
    if (world_.is_first()) write_reference_scores(shard, datasets_);
  });
}

void ReferenceProgress::restore() const {
  if (world_.all().max(world_.is_first() && checkpoint::is_our_checkpoint(folder_) ? 1 : 0) == 0) return;
  world_.run_and_agree([&] {
    const checkpoint::Checkpoint kept(folder_);
    if (kept.state().notes == state_.notes) read_reference_scores(kept, datasets_);
  });
}

}  // namespace preftune::train
