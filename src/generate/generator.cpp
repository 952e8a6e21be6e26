#include "generate/generator.h"

#include <string>

#include "data/row_bytes.h"
#include "generate/pace.h"
#include "generate/partition.h"

namespace preftune::generate {

Generation generate(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh,
                    std::span<const Request> requests, const GenerationSettings& settings, const CacheLimits& limits,
                    const RandomStream& random, const StandInSampler& stand_in) {
  Engine engine(decoder, device, mesh, settings, limits, random, stand_in);
  std::vector<Response> completions;
  for (const Request& request : requests) completions.resize(engine.submit(request).end);
  Pace pace(mesh, engine, settings.lockstep);
  while (engine.schedule()) {
    pace.before_pass();
    for (const int64_t id : engine.step()) completions[id] = engine.release(id);
  }
  while (!pace.meet({}).is_none()) {
  }
  return {std::move(completions), engine.counts()};
}

Generation generate_everywhere(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh,
                               std::span<const Request> requests, const GenerationSettings& settings,
                               const CacheLimits& limits, const RandomStream& random, const StandInSampler& stand_in) {
  const auto shares = partition_requests(requests, settings.max_new_tokens, mesh.sampling.size());
  std::vector<Request> mine;
  for (const auto& [index, samples] : shares[mesh.sampling.rank()]) {
    const Request& whole = requests[index];
    mine.push_back({whole.prompt, whole.first_number + samples.begin, static_cast<int>(samples.size())});
  }
  const Generation own = generate(decoder, device, mesh, mine, settings, limits, random, stand_in);

  const std::vector<std::string> received = mesh.sampling.all_gather_text(data::to_bytes(own.completions));

  std::vector<int64_t> firsts{0};
  for (const Request& request : requests) firsts.push_back(firsts.back() + request.samples);
  Generation all{std::vector<Response>(firsts.back()), own.counts};
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    std::vector<Response> theirs;
    data::from_bytes(received[rank], theirs);
    auto next = theirs.begin();
    for (const auto& [index, samples] : shares[rank]) {
      for (int64_t i = samples.begin; i < samples.end; ++i) all.completions[firsts[index] + i] = std::move(*next++);
    }
  }
  return all;
}

}  // namespace preftune::generate
