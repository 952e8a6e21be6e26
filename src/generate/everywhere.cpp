// Generation over all data ranks: each samples its hand of the requests, and they exchange the completions.
#include <string>

#include "data/row_bytes.h"
#include "generate/dealing.h"
#include "generate/generator.h"

namespace preftune::generate {

void transfer(auto& archive, Completion& one) { archive(one.tokens, one.logprobs, one.ended); }

Generation generate_everywhere(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh,
                               std::span<const Request> requests, const GenerationSettings& settings,
                               const CacheLimits& limits, const RandomStream& random) {
  const auto hands = deal_requests(requests, settings.max_new_tokens, mesh.data.size());
  std::vector<Request> mine;
  for (const auto& [index, samples] : hands[mesh.data.rank()]) {
    const Request& whole = requests[index];
    mine.push_back({whole.prompt, whole.first_number + samples.begin, static_cast<int>(samples.size())});
  }
  const Generation own = generate(decoder, device, mesh, mine, settings, limits, random);

  const std::vector<std::string> received = mesh.data.host().all_gather_text(data::to_bytes(own.completions));

  std::vector<int64_t> firsts{0};
  for (const Request& request : requests) firsts.push_back(firsts.back() + request.samples);
  Generation all{std::vector<Completion>(firsts.back()), own.counts};
  for (size_t rank = 0; rank < hands.size(); ++rank) {
    std::vector<Completion> theirs;
    data::from_bytes(received[rank], theirs);
    auto next = theirs.begin();
    for (const auto& [index, samples] : hands[rank]) {
      for (int64_t i = samples.begin; i < samples.end; ++i) all.completions[firsts[index] + i] = std::move(*next++);
    }
  }
  return all;
}

}  // namespace preftune::generate
