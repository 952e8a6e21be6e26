// Generation over all data ranks: each samples its hand of the requests, and they exchange the completions.
#include <string>

#include "generate/dealing.h"
#include "generate/generator.h"

namespace preftune {
namespace {

template <class T>
void write(std::string& bytes, const std::vector<T>& values) {
  bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
}

template <class T>
std::vector<T> read(std::string_view& bytes, size_t count) {
  std::vector<T> values(count);
  bytes.copy(reinterpret_cast<char*>(values.data()), count * sizeof(T));
  bytes.remove_prefix(count * sizeof(T));
  return values;
}

void write_completion(std::string& bytes, const Completion& completion) {
  write<size_t>(bytes, {completion.tokens.size(), completion.ended ? 1U : 0U});
  write(bytes, completion.tokens);
  write(bytes, completion.logprobs);
}

Completion read_completion(std::string_view& bytes) {
  const std::vector<size_t> header = read<size_t>(bytes, 2);
  return {read<int32_t>(bytes, header[0]), read<float>(bytes, header[0]), header[1] != 0};
}

}  // namespace

Generation generate_everywhere(Decoder& decoder, Device& device, const Mesh& mesh, std::span<const Request> requests,
                               const GenerationSettings& settings, const CacheLimits& limits,
                               const RandomStream& random) {
  const auto hands = deal_requests(requests, settings.max_new_tokens, mesh.data.size());
  std::vector<Request> mine;
  for (const auto& [index, samples] : hands[mesh.data.rank()]) {
    const Request& whole = requests[index];
    mine.push_back({whole.prompt, whole.first_number + samples.begin, static_cast<int>(samples.size())});
  }
  const Generation own = generate(decoder, device, mesh, mine, settings, limits, random);

  std::string sent;
  for (const Completion& completion : own.completions) write_completion(sent, completion);
  const std::vector<std::string> received = mesh.data.host().all_gather_text(sent);

  std::vector<int64_t> firsts{0};
  for (const Request& request : requests) firsts.push_back(firsts.back() + request.samples);
  Generation all{std::vector<Completion>(firsts.back()), own.counts};
  for (size_t rank = 0; rank < hands.size(); ++rank) {
    std::string_view bytes = received[rank];
    for (const auto& [index, samples] : hands[rank]) {
      for (int64_t i = samples.begin; i < samples.end; ++i) all.completions[firsts[index] + i] = read_completion(bytes);
    }
  }
  return all;
}

}  // namespace preftune
