#include "plan/planner.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <list>
#include <set>

#include "backend/vendor_attention.h"
#include "base/error.h"
#include "base/log.h"
#include "nn/attention.h"
#include "plan/remedies.h"

namespace preftune::plan {
namespace {

// The estimates are rough, so a simpler layout wins unless another is this much faster.
constexpr double kWorthwhileGain = 1.03;
// The estimates take no account of cuDNN, which is expected to save more than this of a step.
constexpr double kCudnnGain = 1.05;
constexpr int64_t kWorthwhileSaving = int64_t{128} << 20;
constexpr int64_t kSmallestLogitChunk = 256;

// Offloading takes the hosts' memory and the bus, so it must gain this much over a layout that does without.
constexpr double kOffloadingGain = 1.1;

// The first rank has the largest share of everything, except perhaps of the key-value heads: those that it holds, and
// those that it attends with.
std::vector<parallel::MeshRank> fullest_ranks(const spec::ModelSpec& model, const runtime::Layout& layout) {
  std::vector<parallel::MeshRank> fullest{{}};
  for (const int members : std::set{1, layout.context}) {
    const auto width_on = [&](parallel::MeshRank rank) {
      int64_t width = 0;
      for (const spec::AttentionSpec& attention : model.attentions()) {
        const nn::HeadShare share(attention, layout.tensor, rank.tensor);
        width += nn::AttendedHeads(attention, share, members, rank.context).key_value.size() * attention.head_size;
      }
      return width;
    };
    std::vector<parallel::MeshRank> ranks;
    ranks.reserve(static_cast<size_t>(layout.tensor) * members);
    for (int i = 0; i < layout.tensor * members; ++i) ranks.push_back({i % layout.tensor, i / layout.tensor});
    const parallel::MeshRank widest = *std::ranges::max_element(ranks, {}, width_on);
    if (std::ranges::count(fullest, widest) == 0) fullest.push_back(widest);
  }
  return fullest;
}

// One way to place the state, on which the choices for a pass are tried.
class LayoutSearch {
 public:
  LayoutSearch(const PlannedJob& job, const runtime::Machine& machine, const runtime::Layout& layout)
      : job_(job), machine_(machine), settings_(job.settings.runtime.layout), layout_(layout) {
    for (const parallel::MeshRank rank : fullest_ranks(job.model.config, layout))
      ranks_.emplace_back(job, machine, layout, rank);
    const std::array sizes{layout.tensor, layout.context, layout.zero_group, layout.copies() / layout.zero_group};
    overhead_ = machine.overhead(static_cast<int>(std::ranges::count_if(sizes, [](int size) { return size > 1; })));
  }

  int64_t at_rest() { return ranks_.front().resting_bytes() + overhead_; }

  Candidate leanest() {
    choose_sampling();
    const std::vector<runtime::Layout> passes = passes_with(recomputations().back());
    return attempt(passes.back());
  }

  // If leanest() fits. Each way to recompute gets the largest micro-batches that fit.
  Candidate fastest() {
    const auto fits = [&](const runtime::Layout& pass) { return attempt(pass).needed() <= machine_.memory; };
    std::optional<Candidate> best;
    std::vector<runtime::Recompute> ways = recomputations();
    // A dry run of a long row is slow, so the others are spared theirs where the leanest way needs tiles.
    if (has_long_rows() && !fits(passes_with(ways.back()).front())) ways = {ways.back()};
    for (const runtime::Recompute recompute : ways) {
      const std::vector<runtime::Layout> passes = passes_with(recompute);
      if (!fits(passes.front()) && !fits(passes.back())) continue;
      const auto largest = std::ranges::find_if(passes, fits);
      const Candidate candidate = attempt(*largest);
      if (!best || kWorthwhileGain * candidate.usage.step_seconds < best->usage.step_seconds) best = candidate;
      if (largest == passes.begin()) break;  // More recomputation can only be slower.
    }
    return machine_.gpu ? with_kept_logits(best.value()) : with_cheap_saving(best.value());
  }

 private:
  bool has_long_rows() const { return job_.workload.longest_row > 4 * machine_.enough_tokens() * layout_.context; }

  // The backward pass computes all chunks of logits again but the last, so memory that is left goes to a larger one.
  // Of a long row, that would still be a small part.
  Candidate with_kept_logits(const Candidate& candidate) {
    if (has_long_rows()) return candidate;
    if (settings_.logit_chunk || !job_.model.config.has_token_head || !job_.model.tuning.training) return candidate;
    runtime::Layout pass = candidate.layout;
    pass.logit_chunk = ceil_div(std::max(pass.micro_batch_tokens, job_.workload.longest_row), pass.context);
    for (; pass.logit_chunk > runtime::kUsualLogitChunk; pass.logit_chunk = ceil_div(pass.logit_chunk, 2)) {
      if (const Candidate larger = attempt(pass); larger.needed() <= machine_.memory) return larger;
    }
    return candidate;
  }

  // A job has its GPUs to itself, but shares a host's memory. So on CPUs it saves what costs next to no time.
  Candidate with_cheap_saving(const Candidate& candidate) {
    const bool has_choice = candidate.layout.recompute == runtime::Recompute::kNone && recomputations().size() > 1;
    if (!has_choice || candidate.usage.peak - candidate.usage.state.total() < kWorthwhileSaving) return candidate;
    runtime::Layout pass = candidate.layout;
    pass.recompute = runtime::Recompute::kSelective;
    const Candidate leaner = attempt(pass);
    const bool is_cheap = leaner.usage.step_seconds <= kWorthwhileGain * candidate.usage.step_seconds;
    return is_cheap && leaner.needed() + kWorthwhileSaving <= candidate.needed() ? leaner : candidate;
  }

  // Sampling and training never hold memory at the same time, so the choices for the one do not bear on the other.
  void choose_sampling() {
    const std::vector<std::vector<runtime::Layout>> ways = ways_to_sample(job_, layout_, machine_.enough_sequences());
    if (!ways.empty()) layout_ = ways.back().back();
    double least = std::numeric_limits<double>::infinity();
    for (const std::vector<runtime::Layout>& choices : ways) {
      Usage usage;
      const auto first_to_fit = std::ranges::find_if(choices, [&](const runtime::Layout& choice) {
        return std::ranges::all_of(ranks_, [&](DryRun& rank) {
          usage = rank.run_sampling(choice);
          return usage.reserve + overhead_ <= machine_.memory;
        });
      });
      if (first_to_fit == choices.end() || usage.step_seconds >= least) continue;
      least = usage.step_seconds;
      layout_ = *first_to_fit;
    }
  }

  std::vector<runtime::Recompute> recomputations() const {
    if (settings_.recompute) return {*settings_.recompute};
    if (!job_.model.tuning.training) return {runtime::Recompute::kNone};
    if (settings_.offloads_activations.value_or(false)) return {runtime::Recompute::kFull};
    return {runtime::Recompute::kNone, runtime::Recompute::kSelective, runtime::Recompute::kFull};
  }

  // From the largest to the smallest: micro-batches shrink to one row, and then each way to save on a row is added.
  std::vector<runtime::Layout> passes_with(runtime::Recompute recompute) {
    const int64_t enough = machine_.enough_tokens() * layout_.context;
    const int64_t longest = job_.workload.longest_row;
    const auto whole_rows = [&](int64_t tokens) {
      return std::max(longest, job_.workload.uniform ? tokens / longest * longest : tokens);
    };
    runtime::Layout pass = layout_;
    pass.recompute = recompute;
    pass.logit_chunk = settings_.logit_chunk.value_or(runtime::kUsualLogitChunk);
    pass.mlp_tile = settings_.mlp_tile.value_or(0);
    pass.offloads_activations = job_.model.tuning.training && settings_.offloads_activations.value_or(false);
    const int64_t of_rank = most_rows_of_rank(job_, layout_, job_.workload.batch_rows) * longest;
    pass.micro_batch_tokens =
        settings_.micro_batch_tokens.value_or(std::min(enough, whole_rows(std::min(enough, of_rank))));
    std::vector passes{pass};
    while (!settings_.micro_batch_tokens && pass.micro_batch_tokens > longest) {
      pass.micro_batch_tokens = whole_rows(pass.micro_batch_tokens / 2);
      passes.push_back(pass);
    }
    const bool keeps_little = recompute == runtime::Recompute::kFull || !job_.model.tuning.training;
    if (!settings_.mlp_tile && keeps_little && std::max(longest, pass.micro_batch_tokens) > enough) {
      pass.mlp_tile = machine_.enough_tokens();
      passes.push_back(pass);
    }
    const auto add_smaller_logits = [&] {
      if (settings_.logit_chunk || !job_.model.config.has_token_head || longest <= kSmallestLogitChunk) return;
      passes.push_back(pass);
      passes.back().logit_chunk = kSmallestLogitChunk;
    };
    add_smaller_logits();
    if (settings_.offloads_activations || recompute != runtime::Recompute::kFull || !machine_.gpu) return passes;
    pass.offloads_activations = true;
    const auto without = std::ssize(passes);
    passes.push_back(pass);
    add_smaller_logits();
    if (!hosts_can_pin(attempt(passes.back()).usage.pinned)) passes.resize(without);
    return passes;
  }

  // An eighth is left to the programs, their rows and the files on their way to the disk.
  bool hosts_can_pin(int64_t of_rank) const {
    return !machine_.host_memory || machine_.of_node(of_rank) <= *machine_.host_memory / 8 * 7;
  }

  Candidate attempt(const runtime::Layout& pass) {
    if (const auto known = std::ranges::find(tried_, pass, &Candidate::layout); known != tried_.end()) return *known;
    Candidate candidate{.layout = pass, .positions = job_.positions(), .overhead = overhead_};
    for (DryRun& rank : ranks_) {
      const Usage usage = rank.run(pass);
      const int64_t reserve = std::max(usage.reserve, candidate.usage.reserve);
      if (usage.peak > candidate.usage.peak) candidate.usage = usage;
      candidate.usage.reserve = reserve;
    }
    if (!machine_.gpu) candidate.overhead += candidate.usage.pinned;
    return tried_.emplace_back(candidate);
  }

  const PlannedJob& job_;
  const runtime::Machine& machine_;
  const runtime::LayoutSettings& settings_;
  runtime::Layout layout_;
  std::list<DryRun> ranks_;
  int64_t overhead_ = 0;
  std::vector<Candidate> tried_;
};

// More ranks than heads would leave some idle, and a context rank needs enough of a row's tokens to keep it busy. Other
// layouts are tried only if they are asked for.
std::vector<runtime::Layout> layouts_of(const PlannedJob& job, const runtime::Machine& machine) {
  const runtime::LayoutSettings& settings = job.settings.runtime.layout;
  std::vector<runtime::Layout> layouts = runtime::possible_layouts(settings, machine.ranks, machine.ranks_per_node);
  std::erase_if(layouts, [&](const runtime::Layout& layout) {
    const bool pointless = !job.model.tuning.training && (layout.zero_stage == 1 || layout.zero_stage == 2);
    const bool has_idle_ranks = layout.tensor * layout.context > job.model.config.most_heads();
    const bool has_few_tokens = job.workload.longest_row < layout.context * machine.enough_tokens();
    return (!settings.tensor && layout.tensor > 1 && has_idle_ranks) ||
           (!settings.context && layout.context > 1 && (has_idle_ranks || has_few_tokens)) ||
           (!settings.zero_stage && !settings.zero_group && pointless);
  });
  return layouts;
}

// The allowance for CUDA and NCCL is an estimate. So a layout fits only with the least margin, and one with the usual
// margin is preferred.
runtime::Machine with_margin(runtime::Machine machine, bool is_least) {
  machine.memory -=
      is_least ? machine.least_margin() : std::max(machine.least_margin(), machine.gpu ? machine.memory / 50 : 0);
  return machine;
}

// For each shape of the mesh, only the highest ZeRO stage can be the leanest.
bool fits_in(const PlannedJob& job, const runtime::Machine& machine) {
  const std::vector<runtime::Layout> layouts = layouts_of(job, machine);
  for (size_t i = layouts.size(); i-- > 0;) {
    if (i + 1 < layouts.size() && layouts[i].tensor == layouts[i + 1].tensor &&
        layouts[i].context == layouts[i + 1].context)
      continue;
    LayoutSearch search(job, machine, layouts[i]);
    if (search.at_rest() <= machine.memory && search.leanest().needed() <= machine.memory) return true;
  }
  return false;
}

Plan plan_in(const PlannedJob& job, runtime::Machine machine, int64_t kept_free = 0) {
  machine.memory -= kept_free;
  Plan plan;
  int64_t least = std::numeric_limits<int64_t>::max();
  std::vector<runtime::Layout> layouts = layouts_of(job, machine);
  std::ranges::reverse(layouts);  // The leanest come first, and spare the hopeless ones a dry run.
  for (const runtime::Layout& layout : layouts) {
    LayoutSearch search(job, machine, layout);
    if (search.at_rest() > std::max(least, machine.memory)) continue;
    const Candidate leanest = search.leanest();
    if (leanest.needed() < least) plan.chosen = leanest;
    least = std::min(least, leanest.needed());
    if (leanest.needed() <= machine.memory) plan.runners_up.insert(plan.runners_up.begin(), search.fastest());
  }
  plan.fits = !plan.runners_up.empty();
  if (!plan.fits) return plan;
  const auto seconds = [](const Candidate& candidate) { return candidate.usage.step_seconds; };
  const auto cost = [&](const Candidate& candidate) {
    return seconds(candidate) * (candidate.layout.offloads_activations ? kOffloadingGain : 1);
  };
  const double best = cost(std::ranges::min(plan.runners_up, {}, cost));
  const auto simplest = std::ranges::find_if(
      plan.runners_up, [&](const Candidate& candidate) { return cost(candidate) <= kWorthwhileGain * best; });
  plan.chosen = *simplest;
  plan.runners_up.erase(simplest);
  int64_t left = machine.memory + kept_free - plan.chosen.needed();
  plan.chosen.has_room_for_cudnn = machine.gpu && left >= VendorAttention::kMostWorkspaceBytes;
  if (plan.chosen.has_room_for_cudnn) left -= VendorAttention::kMostWorkspaceBytes;
  // Memory that would lie idle is a free guard against gaps between tensors. Half is left to the libraries.
  const Usage& usage = plan.chosen.usage;
  plan.chosen.spare = std::min((usage.peak - usage.state.total()) / 4, left / 2);
  std::ranges::stable_sort(plan.runners_up, {}, seconds);
  return plan;
}

bool wants_cudnn(const PlannedJob& job, const runtime::Machine& machine) {
  const runtime::RuntimeSettings& settings = job.settings.runtime;
  return machine.suits_cudnn && settings.uses_cudnn && settings.checks_gpu && job.precision != DType::kFp32 &&
         std::ranges::any_of(job.model.config.attentions(),
                             [](const spec::AttentionSpec& attention) { return attention.soft_cap == 0; });
}

}  // namespace

bool can_fit(const PlannedJob& job, const runtime::Machine& machine) {
  return fits_in(job, with_margin(machine, true));
}

Plan make_plan(const PlannedJob& job, const runtime::Machine& machine) {
  const runtime::Machine usual = with_margin(machine, false);
  Plan plan = plan_in(job, usual);
  if (!plan.fits && machine.gpu) return plan_in(job, with_margin(machine, true));
  if (plan.chosen.has_room_for_cudnn || !wants_cudnn(job, machine)) return plan;
  Plan leaner = plan_in(job, usual, VendorAttention::kMostWorkspaceBytes);
  return leaner.fits && leaner.chosen.usage.step_seconds <= kCudnnGain * plan.chosen.usage.step_seconds ? leaner : plan;
}

Candidate plan_to_run(const PlannedJob& job, const runtime::Machine& machine,
                      const std::optional<runtime::Layout>& recorded) {
  Plan plan;
  if (const auto pinned = recorded ? job.settings.runtime.layout.pinned_to(*recorded) : std::nullopt) {
    PlannedJob as_before = job;
    as_before.settings.runtime.layout = *pinned;
    plan = make_plan(as_before, machine);
  }
  if (!plan.fits) plan = make_plan(job, machine);
  if (plan.fits) return plan.chosen;
  const std::string others =
      machine.memory_of_others == 0
          ? ""
          : fmt::format(", because other processes hold about {} of a GPU", format_bytes(machine.memory_of_others));
  throw InputError(
      "the job does not fit: a rank needs at least {} and has {}{}. It would fit with any one of these: {}.",
      format_bytes(plan.chosen.needed() + machine.least_margin()), format_bytes(machine.memory), others,
      fmt::join(remedies(job, machine), "; "));
}

}  // namespace preftune::plan
