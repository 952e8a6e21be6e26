#include "generate/batcher.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace preftune::generate {

void Pass::append(std::span<const int32_t> added, int32_t state_row, Range earlier, Range prefix) {
  const auto before = static_cast<int32_t>(earlier.size());
  tokens.append(added,
                {.key_begin = static_cast<int32_t>(prefix.begin), .key_count = static_cast<int32_t>(prefix.size())});
  for (int32_t& position : std::span(tokens.positions).last(added.size())) position += before;
  tokens.segments.back().key_begin = static_cast<int32_t>(earlier.begin);
  tokens.segments.back().key_count += before;
  tokens.state_rows.push_back(state_row);
}

void Pass::draw_next(Draw draw) {
  const int32_t source = static_cast<int32_t>(tokens.ids.size()) - 1;
  if (sources.empty() || sources.back() != source) sources.push_back(source);
  rows.push_back(static_cast<int32_t>(sources.size()) - 1);
  draws.push_back(draw);
}

Batcher::Batcher(std::span<const Request> requests, const GenerationSettings& settings, const CacheLimits& limits,
                 const RandomStream& random)
    : settings_(settings), limits_(limits), pool_(limits.slots), free_state_rows_(limits.states()) {
  std::iota(free_state_rows_.rbegin(), free_state_rows_.rend(), 0);
  require(settings.max_new_tokens > 0 && limits.sequences > 0 && limits.prefill_tokens > 0, "the limits are positive");
  for (const Request& request : requests) {
    require(!request.prompt.empty() && request.samples > 0, "a request has a prompt and a sample");
    if (std::ssize(request.prompt) + settings.max_new_tokens > limits.slots) {
      throw InputError(
          "a prompt of {} tokens and an answer of {} do not fit a cache of {}. Shorten the prompt, or lower "
          "max_completion_length.",
          request.prompt.size(), settings.max_new_tokens, limits.slots);
    }
    const Range samples = Range{0, request.samples}.shifted(std::ssize(samples_));
    for (int i = 0; i < request.samples; ++i)
      samples_.push_back({prompts_.size(), random.fork(request.first_number + i)});
    prompts_.push_back(
        {.tokens = request.prompt, .samples = samples, .unfinished = samples.size(), .unstarted = samples.size()});
  }
  completions_.resize(samples_.size());
  admit();
}

bool Batcher::finished(int64_t sample) const {
  return completions_[sample].ended || std::ssize(completions_[sample].tokens) == settings_.max_new_tokens;
}

// A prompt enters only with its first sample. So when nothing runs, either the cache is empty, or it holds one prompt
// and the gap that a sample of it has left: the next sample fits.
void Batcher::admit() {
  for (; first_waiting_ < std::ssize(samples_) && std::ssize(running_) < limits_.sequences; ++first_waiting_) {
    if (finished(first_waiting_)) continue;  // With its first token, which needed no slot.
    Sample& sample = samples_[first_waiting_];
    Prompt& prompt = prompts_[sample.prompt];
    const std::optional<Range> own = pool_.take_highest(settings_.max_new_tokens);
    if (!own) return;
    if (first_waiting_ == prompt.samples.begin) {
      const std::optional<Range> shared = pool_.take_lowest(std::ssize(prompt.tokens));
      if (!shared) return pool_.give_back(*own);
      prompt.slots = *shared;
      prompt.state_row = take_state_row();
      uncached_.push_back(sample.prompt);
    }
    sample.slots = *own;
    running_.push_back(first_waiting_);
  }
}

void Batcher::release(Range slots, int64_t used) {
  pool_.give_back(slots);
  const bool needed_again = first_waiting_ < std::ssize(samples_);
  if (needed_again && used > 0) stale_slots_.push_back({slots.begin, slots.begin + used});
}

int32_t Batcher::take_state_row() {
  require(!free_state_rows_.empty(), "the cache has a state for each sequence, and one more");
  const int32_t row = free_state_rows_.back();
  free_state_rows_.pop_back();
  return row;
}

void Batcher::start_state(Pass& pass, Sample& sample) {
  Prompt& prompt = prompts_[sample.prompt];
  const bool takes_over = --prompt.unstarted == 0;
  sample.state_row = takes_over ? prompt.state_row : take_state_row();
  if (!takes_over) pass.state_copies.push_back({*sample.state_row, prompt.state_row});
}

void Batcher::release_state(const Sample& sample) {
  Prompt& prompt = prompts_[sample.prompt];
  if (sample.state_row || --prompt.unstarted == 0)
    free_state_rows_.push_back(sample.state_row.value_or(prompt.state_row));
}

Pass Batcher::next_pass() {
  Pass pass{.decodes = uncached_.empty(), .stale_slots = std::exchange(stale_slots_, {})};
  drawing_.clear();
  if (pass.decodes) {
    fill_with_sequences(pass);
  } else {
    fill_with_prompts(pass);
  }
  return pass;
}

void Batcher::add_draw(Pass& pass, int64_t sample) {
  const int64_t position = std::ssize(completions_[sample].tokens);
  pass.draw_next({samples_[sample].random.bits(position), position >= settings_.min_new_tokens});
  drawing_.push_back(sample);
}

// Samples that must wait draw their first token too, so a prompt's logits need not be kept.
void Batcher::fill_with_prompts(Pass& pass) {
  for (int64_t room = limits_.prefill_tokens; room > 0 && !uncached_.empty();) {
    Prompt& prompt = prompts_[uncached_.front()];
    const int64_t count = std::min(room, prompt.slots.size() - prompt.cached);
    pass.append(prompt.tokens.subspan(prompt.cached, count), prompt.state_row,
                Range{0, prompt.cached}.shifted(prompt.slots.begin));
    prompt.cached += count;
    room -= count;
    if (prompt.cached < prompt.slots.size()) return;
    for (int64_t sample = prompt.samples.begin; sample < prompt.samples.end; ++sample) add_draw(pass, sample);
    uncached_.pop_front();
  }
}

void Batcher::fill_with_sequences(Pass& pass) {
  for (const int64_t index : running_) {
    Sample& sample = samples_[index];
    if (!sample.state_row) start_state(pass, sample);
    const std::span<const int32_t> answer = completions_[index].tokens;
    pass.append(answer.last(1), *sample.state_row, Range{0, std::ssize(answer) - 1}.shifted(sample.slots.begin),
                prompts_[sample.prompt].slots);
    add_draw(pass, index);
  }
}

void Batcher::accept(std::span<const SampledToken> drawn) {
  require(drawn.size() == drawing_.size(), "every draw was made");
  for (size_t i = 0; i < drawn.size(); ++i) {
    Response& completion = completions_[drawing_[i]];
    const int64_t length = std::min(std::ssize(completion.tokens) + drawn[i].copies, settings_.max_new_tokens);
    completion.tokens.resize(length, drawn[i].token);
    completion.logprobs.resize(length, drawn[i].logprob);
    completion.ended = std::ranges::count(settings_.end_tokens, drawn[i].token) > 0;
    if (!finished(drawing_[i])) continue;
    const Sample& sample = samples_[drawing_[i]];
    release_state(sample);
    if (!sample.slots.empty()) release(sample.slots, std::ssize(completion.tokens) - 1);
    if (Prompt& prompt = prompts_[sample.prompt]; --prompt.unfinished == 0) release(prompt.slots, prompt.cached);
  }
  std::erase_if(running_, [&](int64_t sample) { return finished(sample); });
  admit();
}

}  // namespace preftune::generate
