// The sampling engine: it continues sequences through the decoder's own forward pass, over a paged cache of a fixed
// size. A sequence stays in it from turn to turn, so that text can be appended to one while the others go on decoding.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "generate/batcher.h"
#include "model/decoder.h"
#include "parallel/mesh.h"

namespace preftune::generate {

// This rank's work. The time includes the head and the sampler.
struct GenerationCounts {
  double decode_seconds = 0;
  int64_t prefill_passes = 0;
  int64_t prefill_tokens = 0;
  int64_t decode_steps = 0;
  int64_t decode_tokens = 0;  // A turn's first token is not among them: it comes from a prefill.
  int64_t idle_passes = 0;    // In lockstep, while this rank had nothing to compute.
  int64_t keys_read = 0;      // By decode steps, in a layer with no window. A prompt counts for each of its samples.
};

// Replaces what the sampler has drawn in a prefill pass or a decode step. The planner's device computes no logits.
using StandInSampler = std::function<void(bool decodes, std::span<SampledToken> drawn)>;

// The ranks of a tensor group make the same calls, and get the same results. The cache lives as long as the engine.
class Engine {
 public:
  // The settings must outlive it, and the weights must not change while it lives.
  Engine(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh, const GenerationSettings& settings,
         const CacheLimits& limits, const RandomStream& random, StandInSampler stand_in = {});

  // Starts the request's sequences, and returns their ids, which count up from 0. The prompt is computed once for all.
  // Throws InputError if the prompt and one longest response exceed the cache.
  Range submit(Request request) { return batcher_.submit(std::move(request)); }

  // Makes room for the next pass. False if no sequence can go on until another is appended to or released.
  bool schedule() { return batcher_.schedule(); }
  // Runs the pass that schedule() has just made room for. Returns the sequences whose turn it has ended, with an end
  // token or at max_new_tokens. They keep their pages.
  std::vector<int64_t> step();
  // In lockstep: joins the collectives of the other data ranks' pass.
  void step_idly();

  // Starts another turn of a sequence whose turn has ended. The tokens must leave room for one more.
  void append(int64_t id, std::span<const int32_t> tokens) { batcher_.append(id, tokens); }
  // Ends a sequence, and frees its pages.
  Response release(int64_t id) { return batcher_.release(id); }

  const Response& response(int64_t id) const { return batcher_.response(id); }
  const GenerationCounts& counts() const { return counts_; }
  // How often a sequence has had to give up its pages.
  int64_t preemptions() const { return batcher_.preemptions(); }

 private:
  Buffer logits_of(const Pass& pass, const model::Cache* cache);
  std::vector<SampledToken> run(const Pass& pass);

  model::Decoder& decoder_;
  Device& device_;
  CacheLimits limits_;
  bool pads_steps_;
  std::vector<params::Parameters::Unsharded> weights_;  // So that adapters are folded in once, and not in each pass.
  Sampler sampler_;
  StandInSampler stand_in_;
  model::Cache cache_;
  Batcher batcher_;
  GenerationCounts counts_;
};

}  // namespace preftune::generate
