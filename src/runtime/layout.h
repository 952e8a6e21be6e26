// How a job lies on its ranks, and what it trades for memory. No choice here changes a result by more than rounding.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/mesh.h"

namespace preftune::runtime {

enum class Recompute : uint8_t { kNone, kSelective, kFull };

std::string_view name_of(Recompute recompute);
Recompute recompute_named(std::string_view name);

// Enough targets that a chunk's products outweigh their traffic to the head's gradient.
inline constexpr int64_t kUsualLogitChunk = 2048;

struct Layout {
  // These decide what stays on a device.
  int data = 1;
  int tensor = 1;
  int zero_stage = 0;
  int zero_group = 1;  // Data and context ranks that divide one copy of the state.
  bool sequence_parallel = false;
  int context = 1;

  // These may change from pass to pass.
  Recompute recompute = Recompute::kNone;
  int64_t micro_batch_tokens = 0;  // Over a whole context group. A longer row is a micro-batch of its own.
  int64_t mlp_tile = 0;            // In tokens. Zero for no tiles.
  bool offloads_activations = false;
  int64_t logit_chunk = kUsualLogitChunk;
  int64_t concurrent_samples = 0;  // On a data or context rank, where answers are sampled.
  int64_t cached_samples = 0;      // How many of them the cache holds at their full length.
  bool gathers_to_sample = false;  // Under ZeRO stage 3: all weights once a step, and not each for every token.

  bool operator==(const Layout&) const = default;
  parallel::MeshShape mesh() const { return {tensor, zero_group, context}; }
  // The tensor groups. Each has gradients of its own, and samples its own answers.
  int copies() const { return data * context; }
  bool divides_weights() const { return zero_stage == 3 && zero_group > 1; }
  // The most that a micro-batch of up to so many rows can hold.
  int64_t most_tokens(int64_t rows, int64_t longest_row) const;
};

// "2 data x 8 context x 4 tensor, ZeRO 3, recompute selective, micro-batches of 4,096 tokens"
std::string describe(const Layout& layout);

// What is unset is the planner's to choose.
struct LayoutSettings {
  std::optional<int> tensor;
  std::optional<int> context;
  std::optional<int> zero_stage;
  std::optional<int> zero_group;
  std::optional<Recompute> recompute;
  std::optional<int64_t> micro_batch_tokens;
  std::optional<int64_t> mlp_tile;
  std::optional<bool> offloads_activations;
  std::optional<int64_t> logit_chunk;
  bool sequence_parallel = true;
  std::optional<int64_t> concurrent_samples;
  std::optional<int64_t> cached_samples;  // Only a resumed run has it.
  std::optional<bool> gathers_to_sample;

  // These settings with the choices of an earlier job's layout, if none that is set disagrees.
  std::optional<LayoutSettings> pinned_to(const Layout& then) const;
};

// The ways to place state that the settings allow, the simplest first, with the other choices at their defaults.
// Throws an InputError that names the nearest settings which can work, if there is none.
std::vector<Layout> possible_layouts(const LayoutSettings& settings, int ranks, int ranks_per_node);

// Where a model is built: on a rank of a job, or on a rank of a dry run.
struct ParallelContext {
  Device& device;
  const parallel::Mesh& mesh;
  const Layout& layout;
};

}  // namespace preftune::runtime
