#include "generate/partition.h"

#include <algorithm>
#include <functional>

namespace preftune::generate {

std::vector<std::vector<RequestPart>> partition_requests(std::span<const Request> requests, int64_t max_new_tokens,
                                                         int ranks) {
  const auto cost = [&](const RequestPart& part) {
    return std::ssize(requests[part.request].prompt) + part.samples.size() * max_new_tokens;
  };

  std::vector<int> pieces(requests.size(), 1);
  for (int64_t idle = ranks - std::ssize(requests); idle > 0; --idle) {
    int64_t highest = 0;
    size_t dearest = 0;
    for (size_t i = 0; i < requests.size(); ++i) {
      const RequestPart largest{i, split(requests[i].samples, pieces[i], 0)};
      if (largest.samples.size() == 1 || cost(largest) <= highest) continue;
      highest = cost(largest);
      dearest = i;
    }
    if (highest == 0) break;
    ++pieces[dearest];
  }

  std::vector<RequestPart> parts;
  for (size_t i = 0; i < requests.size(); ++i) {
    for (int piece = 0; piece < pieces[i]; ++piece) parts.push_back({i, split(requests[i].samples, pieces[i], piece)});
  }
  std::ranges::stable_sort(parts, std::greater{}, cost);
  std::vector<std::vector<RequestPart>> shares(ranks);
  std::vector<int64_t> loads(ranks);
  for (const RequestPart& part : parts) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += cost(part);
    shares[lightest - loads.begin()].push_back(part);
  }
  return shares;
}

}  // namespace preftune::generate
