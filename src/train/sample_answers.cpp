#include "train/sample_answers.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "generate/completion_text.h"
#include "generate/generator.h"
#include "train/folder_files.h"

namespace preftune {
namespace {

bool writes_samples(const TrainSettings& settings, const LoadedModel& model) {
  return settings.eval_samples > 0 && model.blueprint.config.has_token_head;
}

GenerationSettings greedy(const TrainSettings& settings, const LoadedModel& model) {
  return {.sampling = {.greedy = true},
          .max_new_tokens = settings.eval_max_new_tokens,
          .ends_with_model = true,
          .lockstep = model.parameters.gathers_values()};
}

// Long prompts take turns, so that a few samples never need more memory than training does.
CacheLimits limits_for(const Place& place, const TrainSettings& settings, int64_t longest_prompt) {
  return {.slots = longest_prompt + settings.eval_samples * settings.eval_max_new_tokens,
          .sequences = settings.eval_samples,
          .prefill_tokens = std::min({CacheLimits().prefill_tokens, place.layout.micro_batch_tokens, longest_prompt})};
}

}  // namespace

std::vector<std::string> sample_answers(const Place& place, const TrainSettings& settings, const ModelSource& source,
                                        LoadedModel& model, const Dataset& held_out, int64_t step) {
  if (!writes_samples(settings, model)) return {};
  std::vector<Request> requests;
  int64_t longest = 0;
  for (const Row& row : held_out.rows) {
    if (std::ssize(requests) == settings.eval_samples) break;
    if (std::ranges::count(requests, row.prompt, &Request::prompt) > 0) continue;
    requests.push_back({row.prompt, std::ssize(requests), 1});
    longest = std::max(longest, std::ssize(row.prompt));
  }
  const Tokenizer& tokenizer = source.encoder->tokenizer();
  GenerationSettings generation = greedy(settings, model);
  generation.fit_to_model(end_tokens(source.files, tokenizer), source.config.vocabulary);
  const Generation answers = generate_everywhere(model.decoder, place.device, place.mesh, requests, generation,
                                                 limits_for(place, settings, longest), RandomStream(0));
  std::vector<std::string> lines;
  for (size_t i = 0; i < requests.size(); ++i) {
    const Tokens& prompt = requests[i].prompt;
    lines.push_back(
        nlohmann::ordered_json{{"step", step},
                               {"prompt", tokenizer.decode(prompt, false)},
                               {"completion", completion_text(tokenizer, prompt, answers.completions[i].tokens)}}
            .dump());
  }
  return lines;
}

void rehearse_sample_answers(const Place& place, const TrainSettings& settings, LoadedModel& model,
                             int64_t longest_prompt) {
  if (!writes_samples(settings, model)) return;
  rehearse_generation(model.decoder, place.device, place.mesh, greedy(settings, model),
                      limits_for(place, settings, longest_prompt), longest_prompt);
}

}  // namespace preftune
