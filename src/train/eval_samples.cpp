#include "train/eval_samples.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace preftune::train {
namespace {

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
data::Tokens prompt_of(const data::Example& row, const data::Tokens& opening) {
  if (row.prompt.size() > 1 || row.completions.size() > 1) return row.prompt;
  data::Tokens text = row.prompt;
  text.insert(text.end(), row.completions.front().tokens.begin(), row.completions.front().tokens.end());
  const auto last = std::ranges::find_end(text, opening);
  text.resize(last.empty() ? text.size() / 2 : last.end() - text.begin());
  return text;
}

}  // namespace

generate::GenerationSettings EvalSampling::greedy(int64_t max_new_tokens) {
  return {.sampling = {.greedy = true}, .max_new_tokens = max_new_tokens, .ends_with_model = true};
}

std::vector<data::Tokens> eval_prompts(const data::StoredRows& held_out, const data::RowEncoder& encoder,
                                       int64_t count) {
  const data::Tokens opening = answer_opening(encoder);
  std::vector<data::Tokens> prompts;
  for (int64_t i = 0; i < held_out.size() && std::ssize(prompts) < count; ++i) {
    data::Tokens prompt = prompt_of(held_out.store->row(i), opening);
    if (std::ranges::count(prompts, prompt) == 0) prompts.push_back(std::move(prompt));
  }
  return prompts;
}

std::vector<data::Example> sample_for_evaluation(const runtime::ParallelContext& place, load::LoadedModel& model,
                                                 const EvalSampling& sampling) {
  if (sampling.prompts.empty()) return {};
  std::vector<generate::Request> requests;
  int64_t longest = 0;
  for (const data::Tokens& prompt : sampling.prompts) {
    requests.push_back({prompt, std::ssize(requests), 1});
    longest = std::max(longest, std::ssize(prompt));
  }
  generate::GenerationSettings settings = sampling.generation;
  settings.lockstep = model.parameters.gathers_values();
  // Long prompts take turns, so that a few samples never need more memory than training does.
  const generate::CacheLimits limits{
      .pages = generate::pages_for(longest) + std::ssize(requests) * generate::pages_for(settings.max_new_tokens),
      .sequences = std::ssize(requests),
      .prefill_tokens = std::min({generate::CacheLimits().prefill_tokens, place.layout.micro_batch_tokens, longest})};
  generate::Generation generation = generate::generate_everywhere(model.decoder, place.device, place.mesh, requests,
                                                                  settings, limits, RandomStream(0), sampling.stand_in);
  std::vector<data::Example> rows;
  rows.reserve(requests.size());
  for (size_t i = 0; i < requests.size(); ++i)
    rows.push_back({.prompt = requests[i].prompt, .completions = {{std::move(generation.completions[i].tokens)}}});
  return rows;
}

}  // namespace preftune::train
