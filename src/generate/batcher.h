// Continuous batching, on the host: which prompts and sequences are in the cache, and what the next pass computes.
// Samples join in the order of the requests, as soon as there is room.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "base/random.h"
#include "data/packing.h"
#include "generate/request.h"
#include "generate/sampler.h"
#include "generate/slot_pool.h"

namespace preftune::generate {

// A prefill pass over prompts, or a decode step with one token of each running sequence.
struct Pass {
  struct StateCopy {
    int32_t to = 0;
    int32_t from = 0;
  };

  bool decodes = false;
  std::vector<Range> stale_slots;       // To be zeroed first, since a pass adds into the cache.
  std::vector<StateCopy> state_copies;  // To be made first too: a sample starts from its prompt's state.
  data::PackedTokens tokens;
  std::vector<int32_t> sources;  // The packed tokens whose logits are needed.
  std::vector<Draw> draws;
  std::vector<int32_t> rows;  // For each draw, its source's place in `sources`.

  // Adds tokens that follow those in the slots `prefix` and then `earlier`, and go into the slots after those.
  void append(std::span<const int32_t> added, int32_t state_row, Range earlier, Range prefix = {});
  // Adds a draw from the logits of the last token.
  void draw_next(Draw draw);
};

class Batcher {
 public:
  // The requests and the settings must outlive it. Throws InputError if a request can never fit.
  Batcher(std::span<const Request> requests, const GenerationSettings& settings, const CacheLimits& limits,
          const RandomStream& random);

  bool done() const { return running_.empty(); }

  // These two alternate. `drawn` has one entry for each of the pass's draws.
  Pass next_pass();
  void accept(std::span<const SampledToken> drawn);

  std::vector<Response> take_completions() { return std::move(completions_); }

 private:
  struct Prompt {
    std::span<const int32_t> tokens;
    Range samples;
    int64_t unfinished = 0;
    Range slots;
    int64_t cached = 0;
    int64_t unstarted = 0;  // Of the unfinished samples, those that have no state of their own yet.
    int32_t state_row = 0;
  };

  struct Sample {
    size_t prompt = 0;
    RandomStream random;
    Range slots;
    std::optional<int32_t> state_row;
  };

  bool finished(int64_t sample) const;
  void admit();
  void release(Range slots, int64_t used);
  int32_t take_state_row();
  void start_state(Pass& pass, Sample& sample);
  void release_state(const Sample& sample);
  void add_draw(Pass& pass, int64_t sample);
  void fill_with_prompts(Pass& pass);
  void fill_with_sequences(Pass& pass);

  const GenerationSettings& settings_;
  CacheLimits limits_;
  SlotPool pool_;
  std::vector<Prompt> prompts_;
  std::vector<Sample> samples_;
  std::vector<Response> completions_;  // One a sample.
  int64_t first_waiting_ = 0;
  std::vector<int64_t> running_;  // The samples that have slots, in order, so those of one prompt are together.
  std::deque<size_t> uncached_;   // The prompts that have slots, and tokens still to compute.
  std::vector<int64_t> drawing_;  // The sample of each draw of the last pass.
  std::vector<Range> stale_slots_;
  std::vector<int32_t> free_state_rows_;
};

}  // namespace preftune::generate
