#include "generate/generator.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "base/timer.h"
#include "generate/batcher.h"

namespace preftune::generate {
namespace {

// Owns the cache, and runs passes on the device.
class PassRunner {
 public:
  PassRunner(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh, const GenerationSettings& settings,
             const CacheLimits& limits)
      : decoder_(decoder),
        device_(device),
        most_draws_(limits.sequences),
        sampler_(device, mesh.tensor, decoder.head().share(), decoder.head().soft_cap(), settings) {
    if (limits.slots > std::numeric_limits<int32_t>::max()) {
      throw InputError("a cache of {} tokens is too large. Lower max_completion_length or max_concurrent_samples.",
                       limits.slots);
    }
    cache_ = decoder.new_cache(limits.slots, limits.states());
  }

  std::vector<SampledToken> run(const Pass& pass) {
    for (const Range slots : pass.stale_slots) {
      for (const Buffer& layer : cache_.keys_and_values) device_.run(op::Zero{layer.slice_rows(slots)});
    }
    for (const auto [to, from] : pass.state_copies) {
      if (!cache_.states.empty())
        device_.run(op::Copy{cache_.states.slice_rows({to, to + 1}), cache_.states.slice_rows({from, from + 1})});
    }
    const Buffer padded = logits_of(pass, &cache_);
    const Tensor logits = padded.slice_cols({0, decoder_.head().share().size()});
    if (pass.decodes) return sampler_.sample(logits, pass.draws);

    std::vector<SampledToken> drawn;
    for (int64_t first = 0; first < std::ssize(pass.draws); first += most_draws_) {
      const int64_t count = std::min(most_draws_, std::ssize(pass.draws) - first);
      const Buffer repeated = device_.empty(DType::kFp32, count, logits.cols);
      device_.run(
          op::GatherRows{repeated, logits, device_.upload(view_of(std::span(pass.rows).subspan(first, count)))});
      const std::vector<SampledToken> part = sampler_.sample(repeated, std::span(pass.draws).subspan(first, count));
      drawn.insert(drawn.end(), part.begin(), part.end());
    }
    return drawn;
  }

  // Joins the collectives of the other data ranks' pass.
  void run_idle() {
    Pass pass;
    pass.append(data::Tokens{0}, 0, {});
    logits_of(pass, nullptr);
  }

 private:
  // Every pass calls the decoder and the head once, even with no source, since each may gather weights.
  Buffer logits_of(const Pass& pass, const model::Cache* cache) {
    if (pass.decodes) device_.backend().set_graph_capture(true);
    const model::Decoder::Saved record = decoder_.forward(pass.tokens, nn::Keep::kOutputOnly, cache);
    if (pass.decodes) device_.backend().set_graph_capture(false);
    return decoder_.head().logits(record.hidden(), pass.sources);
  }

  model::Decoder& decoder_;
  Device& device_;
  int64_t most_draws_;
  Sampler sampler_;
  model::Cache cache_;
};

// A series of sums in which the data ranks count those that are still sampling. A rank that has finished waits for one
// sum at a time, so the watchdog limits the length of another's pass, and not of all its work.
class BusyCount {
 public:
  explicit BusyCount(const parallel::Communicator& data) : data_(data) {}
  ~BusyCount() {
    if (!pending_.empty()) data_.watchdog().leave_mpi_alone();
  }

  // Waits for the other ranks.
  bool anyone_busy(bool busy) {
    data_.wait(pending_, "sampling");
    start(busy);
    data_.wait(pending_, "sampling");
    return count_[0] > 0;
  }

  // Waits for no one.
  void report_busy() {
    data_.start_sum({}, pending_);  // Only moves the last sum on.
    if (pending_.empty()) start(true);
  }

 private:
  void start(bool busy) {
    count_[0] = busy ? 1 : 0;
    data_.start_sum(count_, pending_);
  }

  const parallel::Communicator& data_;
  std::array<float, 1> count_{};
  std::vector<MPI_Request> pending_;
};

void count_pass(GenerationCounts& counts, const Pass& pass, double seconds) {
  (pass.decodes ? counts.decode_steps : counts.prefill_passes) += 1;
  (pass.decodes ? counts.decode_tokens : counts.prefill_tokens) += std::ssize(pass.tokens.ids);
  if (!pass.decodes) return;
  counts.decode_seconds += seconds;
  for (const op::Segment& segment : pass.tokens.segments) counts.keys_read += segment.prefix_count + segment.key_count;
}

}  // namespace

Generation generate(model::Decoder& decoder, Device& device, const parallel::Mesh& mesh,
                    std::span<const Request> requests, const GenerationSettings& settings, const CacheLimits& limits,
                    const RandomStream& random, const StandInSampler& stand_in) {
  Batcher batcher(requests, settings, limits, random);
  PassRunner runner(decoder, device, mesh, settings, limits);
  BusyCount ranks(mesh.data.host());
  GenerationCounts counts;
  while (!batcher.done()) {
    if (settings.lockstep) {
      ranks.anyone_busy(true);
    } else {
      ranks.report_busy();
    }
    const Stopwatch watch;
    const Pass pass = batcher.next_pass();
    std::vector<SampledToken> drawn = runner.run(pass);
    if (stand_in) stand_in(pass.decodes, drawn);
    batcher.accept(drawn);
    count_pass(counts, pass, watch.seconds());
  }
  while (ranks.anyone_busy(false)) {
    if (!settings.lockstep) continue;
    runner.run_idle();
    ++counts.idle_passes;
  }
  return {batcher.take_completions(), counts};
}

}  // namespace preftune::generate
