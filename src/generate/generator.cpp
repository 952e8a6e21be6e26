#include "generate/generator.h"

#include <algorithm>

#include "base/random.h"

namespace preftune {
namespace {

struct Text {
  size_t index;        // In the prompts.
  int32_t first_slot;  // In the cache.
  int32_t cached = 0;
};

void append_after_cache(PackedTokens& packed, Text& text, std::span<const int32_t> tokens) {
  const op::Segment added = packed.append(tokens);
  for (int32_t& position : std::span(packed.positions).last(tokens.size())) position += text.cached;
  text.cached += added.query_count;
  packed.segments.back().key_begin = text.first_slot;
  packed.segments.back().key_count = text.cached;
}

}  // namespace

std::vector<Tokens> generate(Decoder& decoder, std::span<const Prompt> prompts, const GenerationSettings& settings) {
  std::vector<Text> running;
  int64_t slots = 0;
  for (size_t i = 0; i < prompts.size(); ++i) {
    running.push_back({i, static_cast<int32_t>(slots)});
    slots += std::ssize(prompts[i].tokens) + settings.max_new_tokens;
  }
  const KeyValueCache cache = decoder.new_cache(slots);
  const RandomStream random = RandomStream(settings.seed).fork("sampling");
  const int64_t vocabulary = decoder.config().vocabulary;

  std::vector<Tokens> completions(prompts.size());
  for (int64_t step = 0; step < settings.max_new_tokens && !running.empty(); ++step) {
    PackedTokens packed;
    std::vector<int32_t> last_tokens;
    for (Text& text : running) {
      const std::span<const int32_t> completion = completions[text.index];
      append_after_cache(packed, text, step == 0 ? prompts[text.index].tokens : completion.last(1));
      last_tokens.push_back(static_cast<int32_t>(packed.ids.size()) - 1);
    }
    const Decoder::Record record = decoder.forward(packed, Decoder::Keep::kOutputOnly, &cache);
    const std::vector<float> logits = decoder.head().whole_logits(record.hidden(), last_tokens);
    for (size_t i = 0; i < running.size(); ++i) {
      const double draw = random.fork(prompts[running[i].index].number).uniform(step);
      completions[running[i].index].push_back(
          sample_token(std::span(logits).subspan(i * vocabulary, vocabulary), settings.sampling, draw));
    }
    std::erase_if(running, [&](const Text& text) {
      return std::ranges::count(settings.end_tokens, completions[text.index].back()) > 0;
    });
  }
  return completions;
}

}  // namespace preftune
