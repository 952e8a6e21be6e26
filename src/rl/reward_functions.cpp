#include "rl/reward_functions.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/range.h"
#include "rl/python_bridge.h"

namespace preftune::rl {
namespace {

// Bounds what one reward_timeout must cover, since an evaluation has all held-out prompts at once.
constexpr int64_t kMostSamplesInBatch = 256;

}  // namespace

RewardFunctions::RewardFunctions(const job::RewardSettings& settings)
    : workers_(settings.program.workers),
      bridge_({bridge_command(settings.functions.python, "rewards", settings.functions.paths), workers_,
               settings.program.timeout},
              fmt::to_string(fmt::join(settings.functions.paths, ", "))) {
  // A batch of no samples calls no function, and is answered once they are imported.
  bridge_.score(std::vector<std::string>(workers_, R"({"preftune":{"samples":0}})"));
}

std::vector<std::string> RewardFunctions::score(std::vector<std::string> samples, int64_t group,
                                                const TrainerState& state) {
  const int64_t count = std::ssize(samples);
  const int64_t groups = std::min(ceil_div(count / group, workers_), kMostSamplesInBatch / group);
  const int64_t batch = std::max<int64_t>(1, groups) * group;
  for (int64_t first = 0; first < count; first += batch) {
    samples[first].pop_back();  // The object's closing brace.
    samples[first] += fmt::format(
        R"(,"preftune":{{"samples":{},"trainer_state":{{"global_step":{},"max_steps":{},"epoch":{},)"
        R"("num_input_tokens_seen":{}}}}}}})",
        std::min(batch, count - first), state.global_step, state.max_steps, state.epoch, state.num_input_tokens_seen);
  }
  return bridge_.score(samples, batch);
}

}  // namespace preftune::rl
