#include "generate/engine.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/timer.h"
#include "generate/step_padding.h"

namespace preftune::generate {
namespace {

model::Cache cache_for(const model::Decoder& decoder, const CacheLimits& limits, bool pads) {
  if (limits.pages + kPaddingPages > std::numeric_limits<int32_t>::max() / op::kPageTokens) {
    throw InputError("a cache of {} tokens is too large. Lower max_completion_length or max_concurrent_samples.",
                     limits.pages * op::kPageTokens);
  }
  return decoder.new_cache(limits.pages + (pads ? kPaddingPages : 0), limits.states() + (pads ? kPaddingStates : 0));
}

void count_pass(GenerationCounts& counts, const Pass& pass, double seconds) {
  (pass.decodes ? counts.decode_steps : counts.prefill_passes) += 1;
  (pass.decodes ? counts.decode_tokens : counts.prefill_tokens) += std::ssize(pass.tokens.ids);
  if (!pass.decodes) return;
  counts.decode_seconds += seconds;
  for (const op::Segment& segment : pass.tokens.segments) counts.keys_read += segment.prefix_count + segment.key_count;
}

// By the model and not by the cache, since a tensor rank may hold none of a state, and must schedule as the others do.
bool has_states(const spec::ModelSpec& model) {
  return std::ranges::any_of(model.layers, [](const spec::LayerSpec& layer) {
    return std::holds_alternative<spec::DeltaNetSpec>(layer.mixer);
  });
}

}  // namespace

Engine::Engine(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh, const GenerationSettings& settings,
               const CacheLimits& limits, const RandomStream& random, StandInSampler stand_in)
    : decoder_(decoder),
      device_(device),
      limits_(limits),
      pads_steps_(device.backend().info().gpu),
      weights_(decoder.hold_ungathered_weights()),
      sampler_(device, mesh.tensor, decoder.config().vocabulary, decoder.head().share(), decoder.head().soft_cap(),
               settings),
      stand_in_(std::move(stand_in)),
      cache_(cache_for(decoder, limits, pads_steps_)),
      batcher_(settings, limits, has_states(decoder.config()), random) {}

// Every pass calls the decoder and the head once, even with no source, since each may gather weights.
Buffer Engine::logits_of(const Pass& pass, const model::Cache* cache) {
  if (pass.decodes) device_.backend().set_graph_capture(true);
  const model::Decoder::Saved record =
      decoder_.forward(pass.decodes && pads_steps_ ? pad_decode_step(pass.tokens, limits_) : pass.tokens, {}, cache);
  if (pass.decodes) device_.backend().set_graph_capture(false);
  return decoder_.head().logits(record.hidden(), pass.sources);
}

std::vector<SampledToken> Engine::run(const Pass& pass) {
  for (const auto [to, from] : pass.state_copies) {
    if (!cache_.states.empty())
      device_.run(op::Copy{cache_.states.slice_rows({to, to + 1}), cache_.states.slice_rows({from, from + 1})});
  }
  const Buffer padded = logits_of(pass, &cache_);
  const Tensor logits = padded.slice_cols({0, decoder_.head().share().size()});
  if (pass.draws.size() == pass.sources.size() && !pass.draws.empty()) return sampler_.sample(logits, pass.draws);

  std::vector<SampledToken> drawn;
  for (int64_t first = 0; first < std::ssize(pass.draws); first += limits_.sequences) {
    const int64_t count = std::min(limits_.sequences, std::ssize(pass.draws) - first);
    const Buffer repeated = device_.empty(DType::kFp32, count, logits.cols);
    device_.run(op::GatherRows{repeated, logits, device_.upload(view_of(std::span(pass.rows).subspan(first, count)))});
    const std::vector<SampledToken> part = sampler_.sample(repeated, std::span(pass.draws).subspan(first, count));
    drawn.insert(drawn.end(), part.begin(), part.end());
  }
  return drawn;
}

std::vector<int64_t> Engine::step() {
  const Stopwatch watch;
  const Pass pass = batcher_.next_pass();
  std::vector<SampledToken> drawn = run(pass);
  if (stand_in_) stand_in_(pass.decodes, drawn);
  count_pass(counts_, pass, watch.seconds());
  return batcher_.accept(drawn);
}

void Engine::step_idly() {
  Pass pass;
  pass.append(data::Tokens{0}, 0, {});
  logits_of(pass, nullptr);
  ++counts_.idle_passes;
}

}  // namespace preftune::generate
