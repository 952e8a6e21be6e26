#include "train/sample_answers.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "generate/completion_text.h"
#include "generate/generator.h"
#include "load/folder_files.h"

namespace preftune::train {
namespace {

bool writes_samples(const TrainSettings& settings, const load::LoadedModel& model) {
  return settings.eval_samples > 0 && model.blueprint.config.has_token_head;
}

generate::GenerationSettings greedy(const TrainSettings& settings, const load::LoadedModel& model) {
  return {.sampling = {.greedy = true},
          .max_new_tokens = settings.eval_max_new_tokens,
          .ends_with_model = true,
          .lockstep = model.parameters.gathers_values()};
}

// Long prompts take turns, so that a few samples never need more memory than training does.
generate::CacheLimits limits_for(const runtime::ParallelContext& place, const TrainSettings& settings, int64_t prompts,
                                 int64_t longest_prompt) {
  return {.slots = longest_prompt + prompts * settings.eval_max_new_tokens,
          .sequences = prompts,
          .prefill_tokens =
              std::min({generate::CacheLimits().prefill_tokens, place.layout.micro_batch_tokens, longest_prompt})};
}

// What the template writes to open an answer. Empty if there is none, or if it refuses so plain a conversation.
data::Tokens answer_opening(const data::RowEncoder& encoder) {
  const text::ChatTemplate* chat_template = encoder.chat_template();
  if (chat_template == nullptr) return {};
  const auto question = nlohmann::ordered_json::array({{{"role", "user"}, {"content", "A question"}}});
  try {
    const std::string open = chat_template->render(question, true);
    const std::string closed = chat_template->render(question, false);
    return open.starts_with(closed) ? encoder.tokenizer().encode(open.substr(closed.size()), false) : data::Tokens{};
  } catch (const InputError&) {
    return {};
  }
}

// A row that is one whole text is asked for its last answer, or else for its second half.
data::Tokens prompt_of(const data::Row& row, const data::Tokens& opening) {
  if (row.prompt.size() > 1 || row.answers.size() > 1) return row.prompt;
  data::Tokens text = row.prompt;
  text.insert(text.end(), row.answers.front().begin(), row.answers.front().end());
  const auto last = std::ranges::find_end(text, opening);
  text.resize(last.empty() ? text.size() / 2 : last.end() - text.begin());
  return text;
}

}  // namespace

std::vector<std::string> sample_answers(const runtime::ParallelContext& place, const TrainSettings& settings,
                                        const load::ModelSource& source, load::LoadedModel& model,
                                        const data::Dataset& held_out, int64_t step) {
  if (!writes_samples(settings, model)) return {};
  std::vector<generate::Request> requests;
  int64_t longest = 0;
  const data::Tokens opening = answer_opening(*source.encoder);
  for (const data::Row& row : held_out.rows) {
    if (std::ssize(requests) == settings.eval_samples) break;
    data::Tokens prompt = prompt_of(row, opening);
    if (std::ranges::count(requests, prompt, &generate::Request::prompt) > 0) continue;
    longest = std::max(longest, std::ssize(prompt));
    requests.push_back({std::move(prompt), std::ssize(requests), 1});
  }
  const text::Tokenizer& tokenizer = source.encoder->tokenizer();
  generate::GenerationSettings generation = greedy(settings, model);
  generation.fit_to_model(hf::end_tokens(source.files, tokenizer), source.config.vocabulary);
  const generate::Generation answers =
      generate::generate_everywhere(model.decoder, place.device, place.mesh, requests, generation,
                                    limits_for(place, settings, std::ssize(requests), longest), RandomStream(0));
  std::vector<std::string> lines;
  for (size_t i = 0; i < requests.size(); ++i) {
    const data::Tokens& prompt = requests[i].prompt;
    lines.push_back(nlohmann::ordered_json{
        {"step", step},
        {"prompt", tokenizer.decode(prompt, false)},
        {"completion", generate::completion_text(tokenizer, prompt, answers.completions[i].tokens)}}
                        .dump());
  }
  return lines;
}

void rehearse_sample_answers(const runtime::ParallelContext& place, const TrainSettings& settings,
                             load::LoadedModel& model, int64_t held_out_rows, int64_t longest_prompt) {
  if (!writes_samples(settings, model)) return;
  const int64_t prompts = held_out_rows > 0 ? std::min(held_out_rows, settings.eval_samples) : settings.eval_samples;
  generate::rehearse_generation(model.decoder, place.device, place.mesh, greedy(settings, model),
                                limits_for(place, settings, prompts, longest_prompt), longest_prompt);
}

}  // namespace preftune::train
