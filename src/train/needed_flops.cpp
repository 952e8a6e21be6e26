#include "train/needed_flops.h"

#include "backend/cost.h"
#include "train/batch_runner.h"

namespace preftune::train {

NeededFlops::NeededFlops(const load::LoadedModel& model) : config_(model.blueprint.config) {
  const model::DecoderNames& names = config_.names;
  const nn::ExpertsSpec& experts = config_.experts;
  for (const params::Role role : {params::Role::kTrained, params::Role::kFrozen, params::Role::kQuantised}) {
    const auto weights = role == params::Role::kTrained ? &ByRole::trained : &ByRole::frozen;
    for (const TensorInfo& tensor : model.parameters.global_tensors(role)) {
      if (tensor.shape.size() != 2) continue;
      const auto size = static_cast<double>(tensor.rows() * tensor.cols());
      if (tensor.name.starts_with(names.blocks)) {
        const bool is_picked = experts.count > 0 && tensor.name.find(experts.prefix) != std::string::npos;
        blocks_.*weights += is_picked ? size * experts.picks / experts.count : size;
      }
      if (tensor.name == (config_.tied_head ? names.embedding : names.head) + ".weight") token_head_.*weights = size;
      if (tensor.name == config_.scalar_head + ".weight") scalar_head_.*weights = size;
    }
  }
}

// Without the last `unread` tokens of each answer. Both factors of attention's two products have a gradient, as those
// of a trained weight's have.
double NeededFlops::in_blocks(const data::Row& row, int64_t unread, const ByRole& products) const {
  const int64_t prompt = std::ssize(row.prompt);
  int64_t pairs = 0;
  for (const int window : config_.windows) {
    pairs += visible_pairs(prompt, window);
    for (const data::Tokens& answer : row.answers)
      pairs += visible_pairs(prompt + std::ssize(answer) - unread, window) - visible_pairs(prompt, window);
  }
  const auto tokens = static_cast<double>(row.tokens() - unread * std::ssize(row.answers));
  const auto attended = static_cast<double>(2 * pairs * config_.attention.heads * config_.attention.head_size);
  return 2 * (products.frozen * tokens * blocks_.frozen + products.trained * (tokens * blocks_.trained + attended));
}

double NeededFlops::count(const data::Row& row, const objectives::Reading& reading, const ByRole& products) const {
  int64_t targets = reading.scored == data::Scored::kPromptsAndAnswers ? std::ssize(row.prompt) - 1 : 0;
  for (const data::Tokens& answer : row.answers) targets += targets_of(row, answer, reading.scored);
  const auto in_head = [&](const ByRole& head) {
    return 2 * static_cast<double>(targets) * (products.frozen * head.frozen + products.trained * head.trained);
  };
  return in_blocks(row, 0, products) + (reading.tokens ? in_head(token_head_) : 0) +
         (reading.scalars ? in_head(scalar_head_) : 0);
}

// The first tokens of all answers are drawn from the same logits.
double NeededFlops::sampling(const data::Row& row) const {
  const int64_t logit_rows = 1 + row.tokens() - std::ssize(row.prompt) - std::ssize(row.answers);
  return in_blocks(row, 1, {1, 1}) + 2 * static_cast<double>(logit_rows) * (token_head_.frozen + token_head_.trained);
}

}  // namespace preftune::train
