// Continuous batching, on the host: which prompts and sequences have pages of the cache, and what the next pass
// computes. Sequences enter in the order of their submission, as soon as there is room. If the pages run out, the
// youngest gives up its own, and is computed again later. All this follows from the calls, and never from their timing.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "base/random.h"
#include "generate/free_list.h"
#include "generate/pass.h"
#include "generate/request.h"

namespace preftune::generate {

// Its public methods are those of Engine.
class Batcher {
 public:
  // The settings must outlive it. `has_states` says that the model keeps a recurrent state for each sequence.
  Batcher(const GenerationSettings& settings, const CacheLimits& limits, bool has_states, const RandomStream& random);

  Range submit(Request request);
  void append(int64_t id, std::span<const int32_t> tokens);
  Response release(int64_t id);
  const Response& response(int64_t id) const { return sequences_[id].response; }

  // These three take turns, as long as the first is true. `drawn` has one entry for each of the pass's draws.
  bool schedule();
  Pass next_pass();
  std::vector<int64_t> accept(std::span<const SampledToken> drawn);

  int64_t preemptions() const { return preemptions_; }

 private:
  // What a prompt, or the tokens after it, hold of the cache.
  struct Holding {
    std::vector<int32_t> pages;
    int64_t cached = 0;  // The tokens that have been computed.
    std::optional<int32_t> state_row;
  };

  struct Prompt : Holding {
    data::Tokens tokens;
    Range samples;
    int64_t residents = 0;
    int64_t unstarted = 0;  // Of its resident samples, those that have no state of their own yet.

    bool is_computed() const { return cached == std::ssize(tokens); }
  };

  struct Sequence : Holding {
    size_t prompt = 0;
    RandomStream random;
    Response response;
    int64_t turn_begin = 0;  // In the response.
    bool is_running = true;  // As against between two turns, or released.

    int64_t pending() const { return std::ssize(response.tokens) - cached; }
  };

  int64_t pages_lacking(const Sequence& sequence) const;
  bool may_grow(const Sequence& sequence) const;
  void fill_pages(Holding& holding, int64_t count);
  void drop_pages(Holding& holding);
  void drop_state(Holding& holding);

  std::optional<size_t> next_prompt() const;
  void trim(size_t index);
  void set_waiting(int64_t id, bool waits);
  void leave_cache(int64_t id);
  void grow(int64_t id);
  bool admit(int64_t id);

  void add_draw(Pass& pass, int64_t id);
  void start_state(Pass& pass, Sequence& sequence);
  int64_t add_prompts(Pass& pass, std::span<const int64_t> running);
  void add_sequences(Pass& pass, std::span<const int64_t> ids, int64_t room);

  const GenerationSettings& settings_;
  CacheLimits limits_;
  bool has_states_;
  RandomStream random_;
  FreeList free_pages_;
  FreeList free_state_rows_;
  std::deque<Prompt> prompts_;
  std::deque<Sequence> sequences_;
  std::set<int64_t> residents_;   // The sequences that have pages. Those of one prompt are together.
  std::set<int64_t> waiting_;     // The running ones that have none.
  std::vector<int64_t> drawing_;  // The sequence of each draw of the last pass.
  int64_t preemptions_ = 0;
};

}  // namespace preftune::generate
