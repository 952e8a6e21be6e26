// A prompt keeps its pages while a sample of it is resident, and its state while such a sample has yet to start from
// it. Beyond that, only the prompt of the next sequence to enter keeps either. So the states are at most one more than
// the sequences, and the oldest sequence can always be given the whole cache.
#include "generate/batcher.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace preftune::generate {

Batcher::Batcher(const GenerationSettings& settings, const CacheLimits& limits, bool has_states,
                 const RandomStream& random)
    : settings_(settings),
      limits_(limits),
      has_states_(has_states),
      random_(random),
      free_pages_(limits.pages),
      free_state_rows_(limits.states()) {
  require(settings.max_new_tokens > 0 && limits.sequences > 0 && limits.prefill_tokens > 0, "the limits are positive");
}

Range Batcher::submit(Request request) {
  require(!request.prompt.empty() && request.samples > 0, "a request has a prompt and a sample");
  if (pages_for(std::ssize(request.prompt)) + pages_for(settings_.max_new_tokens) > limits_.pages) {
    throw InputError(
        "a prompt of {} tokens and a completion of {} do not fit a cache of {}. Shorten the prompt, or lower "
        "max_completion_length.",
        request.prompt.size(), settings_.max_new_tokens, limits_.pages * op::kPageTokens);
  }
  const Range ids = Range{0, request.samples}.shifted(std::ssize(sequences_));
  for (int i = 0; i < request.samples; ++i) {
    sequences_.push_back({{}, prompts_.size(), random_.fork(request.first_number + i)});
    waiting_.insert(ids.begin + i);
  }
  prompts_.push_back({{}, std::move(request.prompt), ids});
  return ids;
}

void Batcher::append(int64_t id, std::span<const int32_t> tokens) {
  Sequence& sequence = sequences_[id];
  Response& response = sequence.response;
  const int64_t length = std::ssize(response.tokens) + std::ssize(tokens);
  require(!sequence.is_running && !response.tokens.empty() && length < settings_.max_new_tokens,
          "tokens are appended between two turns, and leave room for the next");
  response.sampled.resize(response.tokens.size(), true);
  response.sampled.resize(length, false);
  response.tokens.insert(response.tokens.end(), tokens.begin(), tokens.end());
  sequence.turn_begin = length;
  sequence.is_running = true;
  if (!residents_.contains(id)) set_waiting(id, true);
}

Response Batcher::release(int64_t id) {
  sequences_[id].is_running = false;
  set_waiting(id, false);
  if (residents_.contains(id)) leave_cache(id);
  return std::exchange(sequences_[id].response, {});
}

// The token that is drawn next needs no slot until it is computed.
int64_t Batcher::pages_lacking(const Sequence& sequence) const {
  return pages_for(std::max<int64_t>(1, std::ssize(sequence.response.tokens))) - std::ssize(sequence.pages);
}

bool Batcher::may_grow(const Sequence& sequence) const {
  return std::ssize(sequence.pages) < pages_for(settings_.max_new_tokens);
}

void Batcher::fill_pages(Holding& holding, int64_t count) {
  for (int64_t i = 0; i < count; ++i) holding.pages.push_back(free_pages_.take());
}

void Batcher::drop_pages(Holding& holding) {
  for (const int32_t page : std::exchange(holding.pages, {})) free_pages_.give_back(page);
  holding.cached = 0;
  drop_state(holding);
}

void Batcher::drop_state(Holding& holding) {
  if (holding.state_row) free_state_rows_.give_back(*std::exchange(holding.state_row, std::nullopt));
}

std::optional<size_t> Batcher::next_prompt() const {
  return waiting_.empty() ? std::nullopt : std::optional(sequences_[*waiting_.begin()].prompt);
}

// Frees what a prompt no longer needs.
void Batcher::trim(size_t index) {
  Prompt& prompt = prompts_[index];
  if (index == next_prompt() || prompt.unstarted > 0) return;
  if (prompt.residents == 0) return drop_pages(prompt);
  drop_state(prompt);
  prompt.cached = std::ssize(prompt.tokens);  // If it was being computed again, that was only for its state.
}

void Batcher::set_waiting(int64_t id, bool waits) {
  const std::optional<size_t> was_next = next_prompt();
  if (waits) {
    waiting_.insert(id);
  } else {
    waiting_.erase(id);
  }
  if (was_next) trim(*was_next);
}

void Batcher::leave_cache(int64_t id) {
  Sequence& sequence = sequences_[id];
  Prompt& prompt = prompts_[sequence.prompt];
  if (!sequence.state_row) --prompt.unstarted;
  --prompt.residents;
  residents_.erase(id);
  drop_pages(sequence);
  if (sequence.is_running) set_waiting(id, true);
  trim(sequence.prompt);
}

// Gives a resident sequence pages for all its tokens, or else takes it out of the cache.
void Batcher::grow(int64_t id) {
  Sequence& sequence = sequences_[id];
  while (pages_lacking(sequence) > free_pages_.size()) {
    const int64_t youngest = *residents_.rbegin();
    const std::optional<size_t> next = next_prompt();
    if (youngest == id && next && prompts_[*next].residents == 0 && !prompts_[*next].pages.empty()) {
      drop_pages(prompts_[*next]);
      continue;
    }
    leave_cache(youngest);
    ++preemptions_;
    if (youngest == id) return;
  }
  fill_pages(sequence, pages_lacking(sequence));
}

// A page is left for each resident that may need another, or the newcomer would soon have to go again.
bool Batcher::admit(int64_t id) {
  if (std::ssize(residents_) == limits_.sequences) return false;
  Sequence& sequence = sequences_[id];
  Prompt& prompt = prompts_[sequence.prompt];
  const int64_t for_prompt = pages_for(std::ssize(prompt.tokens)) - std::ssize(prompt.pages);
  const int64_t spare = std::ranges::count_if(residents_, [&](int64_t other) { return may_grow(sequences_[other]); });
  if (for_prompt + pages_lacking(sequence) + spare > free_pages_.size()) return false;
  fill_pages(prompt, for_prompt);
  fill_pages(sequence, pages_lacking(sequence));
  if (!prompt.state_row) {
    prompt.state_row = free_state_rows_.take();
    if (has_states_) prompt.cached = 0;  // Its final state is gone, even if its keys and values are not.
  }
  ++prompt.residents;
  ++prompt.unstarted;
  residents_.insert(id);
  set_waiting(id, false);
  return true;
}

bool Batcher::schedule() {
  for (const int64_t id : std::vector(residents_.begin(), residents_.end())) {
    if (residents_.contains(id) && sequences_[id].is_running) grow(id);
  }
  while (!waiting_.empty() && admit(*waiting_.begin())) {
  }
  return std::ranges::any_of(residents_, [&](int64_t id) { return sequences_[id].is_running; });
}

void Batcher::add_draw(Pass& pass, int64_t id) {
  const Sequence& sequence = sequences_[id];
  const int64_t position = std::ssize(sequence.response.tokens);
  pass.draw_next({sequence.random.bits(position),
                  position - sequence.turn_begin >= settings_.min_new_tokens,
                  {prompts_[sequence.prompt].tokens, sequence.response.tokens}});
  drawing_.push_back(id);
}

void Batcher::start_state(Pass& pass, Sequence& sequence) {
  Prompt& prompt = prompts_[sequence.prompt];
  if (--prompt.unstarted == 0 && sequence.prompt != next_prompt()) {
    sequence.state_row = std::exchange(prompt.state_row, std::nullopt);
    return;
  }
  sequence.state_row = free_state_rows_.take();
  pass.state_copies.push_back({*sequence.state_row, prompt.state_row.value()});
}

// Returns the room that is left. Samples that must wait draw their first token too, so no logits need be kept.
int64_t Batcher::add_prompts(Pass& pass, std::span<const int64_t> running) {
  int64_t room = limits_.prefill_tokens;
  for (const int64_t id : running) {
    Prompt& prompt = prompts_[sequences_[id].prompt];
    if (room == 0 || prompt.is_computed()) continue;
    const int64_t count = std::min(room, std::ssize(prompt.tokens) - prompt.cached);
    pass.append(std::span(prompt.tokens).subspan(prompt.cached, count), prompt.state_row.value(),
                pass.add_pages(prompt.pages, prompt.cached));
    prompt.cached += count;
    room -= count;
    for (int64_t sample = prompt.samples.begin; prompt.is_computed() && sample < prompt.samples.end; ++sample) {
      if (sequences_[sample].is_running && sequences_[sample].response.tokens.empty()) add_draw(pass, sample);
    }
  }
  return room;
}

// Adds their pending tokens, as far as the room goes. A prompt's pages are entered in the page table once.
void Batcher::add_sequences(Pass& pass, std::span<const int64_t> ids, int64_t room) {
  const Prompt* entered = nullptr;
  Range prefix;
  for (const int64_t id : ids) {
    if (room == 0) return;
    Sequence& sequence = sequences_[id];
    if (const Prompt& prompt = prompts_[sequence.prompt]; std::exchange(entered, &prompt) != &prompt)
      prefix = pass.add_pages(prompt.pages, std::ssize(prompt.tokens));
    if (!sequence.state_row) start_state(pass, sequence);
    const int64_t count = std::min(room, sequence.pending());
    pass.append(std::span(sequence.response.tokens).subspan(sequence.cached, count), *sequence.state_row,
                pass.add_pages(sequence.pages, sequence.cached), prefix);
    sequence.cached += count;
    room -= count;
    if (sequence.pending() == 0) add_draw(pass, id);
  }
}

Pass Batcher::next_pass() {
  std::vector<int64_t> running;
  std::vector<int64_t> behind;  // They have several tokens to compute, and their prompt has none.
  Pass pass{.decodes = true};
  for (const int64_t id : residents_) {
    const Sequence& sequence = sequences_[id];
    if (!sequence.is_running) continue;
    running.push_back(id);
    const bool has_prompt = prompts_[sequence.prompt].is_computed();
    if (has_prompt && sequence.pending() > 1) behind.push_back(id);
    pass.decodes &= has_prompt && sequence.pending() == 1;
  }
  drawing_.clear();
  if (pass.decodes) {
    add_sequences(pass, running, std::ssize(running));
  } else {
    add_sequences(pass, behind, add_prompts(pass, running));
  }
  // Always of one size, so that a decode step's graph can be replayed.
  require(std::ssize(pass.tokens.pages) <= limits_.pages, "the page table names no page twice");
  pass.tokens.pages.resize(limits_.pages);
  return pass;
}

std::vector<int64_t> Batcher::accept(std::span<const SampledToken> drawn) {
  require(drawn.size() == drawing_.size(), "every draw was made");
  std::vector<int64_t> stopped;
  for (size_t i = 0; i < drawn.size(); ++i) {
    Sequence& sequence = sequences_[drawing_[i]];
    Response& response = sequence.response;
    const int64_t copies = std::min(drawn[i].copies, settings_.max_new_tokens - std::ssize(response.tokens));
    response.tokens.insert(response.tokens.end(), copies, drawn[i].token);
    response.logprobs.insert(response.logprobs.end(), copies, drawn[i].logprob);
    if (!response.sampled.empty()) response.sampled.resize(response.tokens.size(), true);
    sequence.cached += copies - 1;
    response.ended = std::ranges::count(settings_.end_tokens, drawn[i].token) > 0;
    if (!response.ended && std::ssize(response.tokens) < settings_.max_new_tokens) continue;
    sequence.is_running = false;
    set_waiting(drawing_[i], false);
    stopped.push_back(drawing_[i]);
  }
  return stopped;
}

}  // namespace preftune::generate
