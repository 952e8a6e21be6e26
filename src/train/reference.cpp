#include "train/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/words.h"
#include "io/boxes.h"
#include "train/saving.h"

namespace preftune {
namespace {

constexpr const char* kSection = "reference";

// [rows, answers], with NaN where a row has no scores.
TensorInfo scores_tensor(const Dataset& dataset) {
  return {dataset.fingerprint(), {std::ssize(dataset.rows), std::ssize(dataset.rows.front().answers)}};
}

void check_same_tokens(const ModelSource& model, const ModelSource& reference) {
  const Tokenizer& ours = model.encoder->tokenizer();
  const Tokenizer& theirs = reference.encoder->tokenizer();
  bool same = ours.size() == theirs.size() &&
              reference.config.vocabulary >= std::min<int64_t>(ours.size(), model.config.vocabulary);
  for (int32_t token = 0; same && token < ours.size(); ++token) {
    same = ours.decode({&token, 1}, false) == theirs.decode({&token, 1}, false);
  }
  if (same) return;
  throw InputError("ref_model_name_or_path: {} has other tokens than {}. Use a reference with the same tokenizer.",
                   reference.name, model.name);
}

}  // namespace

std::vector<Batch> unscored(std::vector<Batch> batches) {
  std::set<const Row*> seen;
  for (size_t i = 0, count = batches.size(); i < count; ++i) {
    if (batches[i].front()->mismatched == nullptr) continue;
    // A batch of their own, so that they are packed as their previews will be.
    Batch mismatched = batches[i];
    for (Row*& row : mismatched) row = row->mismatched;
    batches.push_back(std::move(mismatched));
  }
  for (Batch& batch : batches) {
    std::erase_if(batch, [&](const Row* row) { return !row->reference.empty() || !seen.insert(row).second; });
  }
  std::erase_if(batches, [](const Batch& batch) { return batch.empty(); });
  return batches;
}

std::optional<ModelSource> open_reference(const World& world, const JobSettings& settings, const ModelSource& source) {
  if (settings.reference_name_or_path.empty()) return std::nullopt;
  ModelSource reference = open_model(world, settings.reference_model());
  world.together([&] { check_same_tokens(source, reference); });
  return reference;
}

void score_reference(const Runtime& runtime, const JobSettings& settings, const std::optional<ModelSource>& separate,
                     LoadedModel& model, const std::vector<Batch>& batches,
                     const std::function<void(int64_t)>& after_batch) {
  std::optional<LoadedModel> other;
  if (separate) other.emplace(runtime, *separate);
  LoadedModel& reference = other ? *other : model;
  const int64_t total = std::ssize(batches);
  log_info("reference  {}, as loaded; scoring {}",
           separate                      ? separate->name
           : model.blueprint.tuning.lora ? "the model with its adapter"
                                         : "the model",
           counted(total, "batch"));

  const BatchRunner runner(runtime.place(), settings, reference);
  Progress progress("reference", total);
  int64_t done = 0;
  for (const Batch& batch : batches) {
    runner.score(batch, &Row::reference);
    ++done;
    progress.update(done, fmt::format("{}/{}", done, total));
    if (after_batch) after_batch(done);
  }
}

std::vector<Batch> in_batches(Dataset& dataset, int64_t rows) {
  RowOrder order(dataset.rows, rows, std::nullopt);
  std::vector<Batch> batches;
  for (int64_t step = 1; step <= order.steps_per_epoch(); ++step) batches.push_back(order.batch(step));
  return batches;
}

void write_reference_scores(ShardWriter& shard, const std::vector<Dataset*>& datasets) {
  std::set<std::string> written;  // The held-out rows may be the training rows.
  for (const Dataset* dataset : datasets) {
    const TensorInfo tensor = scores_tensor(*dataset);
    if (!written.insert(tensor.name).second) continue;
    std::vector<float> scores(whole(tensor).size(), std::numeric_limits<float>::quiet_NaN());
    for (int64_t i = 0; i < tensor.rows(); ++i) {
      std::ranges::copy(dataset->rows[i].reference, scores.begin() + i * tensor.cols());
    }
    shard.write(kSection, tensor, whole(tensor), view_of(scores).reshaped(tensor.rows(), tensor.cols()));
  }
}

void read_reference_scores(const Checkpoint& checkpoint, const std::vector<Dataset*>& datasets) {
  for (Dataset* dataset : datasets) {
    const TensorInfo tensor = scores_tensor(*dataset);
    if (std::ranges::count(checkpoint.tensors(kSection), tensor) == 0) continue;
    std::vector<float> scores(whole(tensor).size());
    checkpoint.section(kSection)->read(tensor, whole(tensor), view_of(scores).reshaped(tensor.rows(), tensor.cols()));
    for (int64_t i = 0; i < tensor.rows(); ++i) {
      const auto row = std::span(scores).subspan(i * tensor.cols(), tensor.cols());
      if (!std::isnan(row[0])) dataset->rows[i].reference.assign(row.begin(), row.end());
    }
  }
}

void ReferenceProgress::save() const {
  save_checkpoint(world_, folder_, state_, [&](ShardWriter& shard) {
    if (world_.is_first()) write_reference_scores(shard, datasets_);
  });
}

void ReferenceProgress::restore() const {
  if (world_.all().max(world_.is_first() && std::filesystem::exists(folder_) ? 1 : 0) == 0) return;
  world_.together([&] {
    const Checkpoint kept(folder_);
    if (kept.state().notes == state_.notes) read_reference_scores(kept, datasets_);
  });
}

}  // namespace preftune
