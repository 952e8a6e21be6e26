#include "runtime/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/words.h"

namespace preftune::runtime {
namespace {

constexpr std::array<std::string_view, 3> kRecomputeNames{"none", "selective", "full"};

std::vector<int> divisors_of(int count) {
  std::vector<int> divisors;
  for (int size = 1; size <= count; ++size) {
    if (count % size == 0) divisors.push_back(size);
  }
  return divisors;
}

void check_divides(const LayoutSettings& settings, int ranks) {
  const int tensor = settings.tensor.value_or(1);
  if (ranks % tensor != 0) {
    throw InputError("tensor_parallel_size {} does not divide the job's {} rank{}. Use one of {}, or start {} ranks.",
                     tensor, ranks, ranks == 1 ? "" : "s", fmt::join(divisors_of(ranks), ", "),
                     round_up(ranks, tensor));
  }
  if (const int context = settings.context.value_or(1); ranks / tensor % context != 0) {
    throw InputError("context_parallel_size {} does not divide the job's {}. Use one of {}, or start {} ranks.",
                     context, counted(ranks / tensor, tensor == 1 ? "rank" : "tensor group"),
                     fmt::join(divisors_of(ranks / tensor), ", "), round_up(ranks, int64_t{tensor} * context));
  }
  const int group = settings.zero_group.value_or(1);
  if (ranks / tensor % group != 0) {
    throw InputError("zero_group_size {} does not divide the job's {} data rank{}. Use one of {}, or start {} ranks.",
                     group, ranks / tensor, ranks == tensor ? "" : "s", fmt::join(divisors_of(ranks / tensor), ", "),
                     round_up(ranks, int64_t{tensor} * group));
  }
  if (group > 1 && settings.zero_stage == 0) {
    throw InputError("zero_group_size is {}, but zero_stage 0 divides nothing. Use stage 1, 2 or 3, or remove the key.",
                     group);
  }
}

// State is divided over all data ranks, or over those of a node.
std::vector<int> zero_groups(const LayoutSettings& settings, int data, int data_in_node) {
  if (settings.zero_group) return {*settings.zero_group};
  if (data_in_node > 1 && data_in_node < data && data % data_in_node == 0) return {data_in_node, data};
  return {data};
}

}  // namespace

std::string_view name_of(Recompute recompute) { return kRecomputeNames.at(static_cast<size_t>(recompute)); }

Recompute recompute_named(std::string_view name) {
  const auto* found = std::ranges::find(kRecomputeNames, name);
  require(found != kRecomputeNames.end(), "a way to recompute is named");
  return static_cast<Recompute>(found - kRecomputeNames.begin());
}

int64_t Layout::most_tokens(int64_t rows, int64_t longest_row) const {
  return std::min(rows * longest_row, std::max(micro_batch_tokens, longest_row));
}

std::string describe(const Layout& layout) {
  const std::string context = layout.context > 1 ? fmt::format(" x {} context", layout.context) : "";
  std::string text =
      fmt::format("{} data{} x {} tensor, ZeRO {}", layout.data, context, layout.tensor, layout.zero_stage);
  if (layout.zero_stage > 0 && layout.zero_group < layout.copies())
    text += fmt::format(" in groups of {}", layout.zero_group);
  text += fmt::format(", recompute {}, micro-batches of {} tokens", name_of(layout.recompute),
                      format_count(layout.micro_batch_tokens));
  if (layout.mlp_tile > 0) text += fmt::format(", MLP tiles of {}", format_count(layout.mlp_tile));
  if (layout.offloads_activations) text += ", activations offloaded";
  if (layout.logit_chunk != kUsualLogitChunk)
    text += fmt::format(", logits for {} at a time", format_count(layout.logit_chunk));
  if (layout.concurrent_samples == 0) return text;
  text += fmt::format(", {} at a time", counted(layout.concurrent_samples, "sample"));
  if (layout.cached_samples < layout.concurrent_samples)
    text += fmt::format(" ({} at full length)", layout.cached_samples);
  if (layout.divides_weights()) text += layout.gathers_to_sample ? " from gathered weights" : " in lockstep";
  return text;
}

std::optional<LayoutSettings> LayoutSettings::pinned_to(const Layout& then) const {
  LayoutSettings pinned = *this;
  const auto agrees = [](auto& setting, auto value) { return std::exchange(setting, value).value_or(value) == value; };
  const bool same = agrees(pinned.tensor, then.tensor) && agrees(pinned.zero_stage, then.zero_stage) &&
                    agrees(pinned.zero_group, then.zero_group) && agrees(pinned.recompute, then.recompute) &&
                    agrees(pinned.micro_batch_tokens, then.micro_batch_tokens) &&
                    agrees(pinned.logit_chunk, then.logit_chunk) && agrees(pinned.context, then.context) &&
                    agrees(pinned.mlp_tile, then.mlp_tile) &&
                    agrees(pinned.offloads_activations, then.offloads_activations);
  const bool samples_alike =
      then.concurrent_samples == 0 ||
      (agrees(pinned.concurrent_samples, then.concurrent_samples) &&
       agrees(pinned.cached_samples, then.cached_samples) && agrees(pinned.gathers_to_sample, then.gathers_to_sample));
  return same && samples_alike ? std::optional(pinned) : std::nullopt;
}

std::vector<Layout> possible_layouts(const LayoutSettings& settings, int ranks, int ranks_per_node) {
  check_divides(settings, ranks);
  std::vector<Layout> layouts;
  for (const int context : divisors_of(ranks)) {
    if (settings.context.value_or(context) != context) continue;
    for (const int tensor : divisors_of(std::gcd(ranks / context, ranks / settings.zero_group.value_or(1)))) {
      if (settings.tensor.value_or(tensor) != tensor) continue;
      const int copies = ranks / tensor;
      for (int stage = 0; stage <= 3; ++stage) {
        for (const int group : stage == 0 ? std::vector{1} : zero_groups(settings, copies, ranks_per_node / tensor)) {
          // With nobody to share with, the stages are all the same.
          const bool allowed = settings.zero_stage ? stage == *settings.zero_stage : (stage == 0) == (group == 1);
          if (!allowed || settings.zero_group.value_or(group) != group) continue;
          layouts.push_back(
              {copies / context, tensor, stage, group, settings.sequence_parallel && tensor > 1, context});
        }
      }
    }
  }
  return layouts;
}

}  // namespace preftune::runtime
