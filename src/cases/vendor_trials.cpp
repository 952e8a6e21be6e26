#include "cases/vendor_trials.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "base/error.h"
#include "cases/bench.h"
#include "cases/builders.h"
#include "cases/check.h"

namespace preftune::cases {
namespace {

using Pass = VendorTrials::Pass;

// Two sound kernels differ by about one rounding of a typical value.
constexpr double kMostRoundings = 8;
constexpr int64_t kGuardRows = 128;

Pass pass_of(const op::Attention& attention, const Tensor& out, bool backward) {
  return {backward,
          attention.q.dtype,
          attention.q.cols,
          attention.k.cols,
          attention.head_size,
          attention.group_size,
          attention.head_offset,
          attention.scale,
          attention.soft_cap,
          attention.window,
          attention.q.stride,
          out.stride};
}

// A prompt with one answer that fills the bucket and enough short ones to fill a call, and then a text by itself. So
// the last call has empty sequences.
std::vector<op::Segment> trial_segments(int32_t bucket) {
  const int32_t prompt = bucket * 3 / 8 + 1;
  std::vector<int32_t> shared{prompt, bucket - prompt};
  for (int32_t i = 0; i < std::clamp(16384 / bucket, 2, 32); ++i) shared.push_back(1 + i % 3);
  return packed_segments({shared, {bucket / 2 + 5}});
}

class AttentionTrial {
 public:
  AttentionTrial(Backend& backend, const Pass& pass, int64_t bucket)
      : backend_(backend),
        pass_(pass),
        segments_(trial_segments(static_cast<int32_t>(bucket))),
        tokens_(segments_.back().query_begin + segments_.back().query_count) {
    const Tensor fields = op::fields_of(segments_);
    // The scores then have a deviation of 2. Each tensor repeats after another prime number of rows.
    const double largest_q = 6 / (pass.scale * std::sqrt(pass.head_size));
    attention_ = {random("q", 251, pass.q_cols, pass.q_stride, largest_q),
                  random("k", 241, pass.k_cols, 2 * pass.k_cols),
                  random("v", 239, pass.k_cols, 2 * pass.k_cols),
                  segments_,
                  bench_.allocate({fields.dtype, 1, fields.cols}),
                  pass.head_size,
                  pass.group_size,
                  pass.head_offset,
                  pass.scale,
                  pass.soft_cap,
                  pass.window};
    backend.upload(attention_.device_segments, fields);
    if (!pass.backward) return;
    forward_ = {bench_.allocate({pass.dtype, tokens_, pass.q_cols}, pass.out_stride), of_heads(), attention_};
    out_gradient_ = random("out_gradient", 233, pass.q_cols, pass.out_gradient_stride);
    scratch_ = of_heads();
    backend.run(forward_);
  }

  struct Results {
    std::array<Tensor, 2> values;  // Out and the log-sum-exp, or the gradients of q and of k and v.
    Tensor surroundings;           // The first of those, with its whole stride and some further rows.
  };

  Results run() {
    const int64_t stride = pass_.backward ? pass_.q_gradient_stride : pass_.out_stride;
    const Tensor surroundings = bench_.allocate({pass_.dtype, tokens_ + kGuardRows, stride});
    bench_.repeat(surroundings, random_matrix("guards", pass_.dtype, 7, 24).view());
    const Tensor own = surroundings.slice_rows({0, tokens_}).slice_cols({0, pass_.q_cols});
    backend_.run(op::Scale{own, own, NAN});
    const Tensor second = pass_.backward ? bench_.allocate({pass_.dtype, tokens_, 2 * pass_.k_cols}) : of_heads();
    if (pass_.backward) {
      backend_.run(op::AttentionBackward{own, second.slice_cols({0, pass_.k_cols}),
                                         second.slice_cols({pass_.k_cols, second.cols}), scratch_, out_gradient_,
                                         forward_.out, forward_.log_sum_exp, attention_});
    } else {
      backend_.run(op::AttentionForward{own, second, attention_});
    }
    return {{own, second}, surroundings};
  }

  // Overwrites `again`.
  bool are_equal(const Results& again, const Results& first) {
    return std::ranges::all_of(std::array{0, 1}, [&](int i) {
      return std::ranges::max(bench_.squared_distances(again.values[i], first.values[i])) == 0;
    });
  }

  // Empty if they agree. Overwrites both.
  std::string difference(const Results& theirs, const Results& ours) {
    const std::array names = pass_.backward ? std::array{"q's gradient", "the gradient of k and v"}
                                            : std::array{"the output", "the log-sum-exp"};
    const double allowed = kMostRoundings * rounding_error(pass_.dtype);
    for (size_t i = 0; i < names.size(); ++i) {
      const std::vector<float> sizes = bench_.squared_lengths(ours.values[i]);
      const std::vector<float> errors = bench_.squared_distances(theirs.values[i], ours.values[i]);
      const double typical = std::accumulate(sizes.begin(), sizes.end(), 0.0) / static_cast<double>(sizes.size());
      for (size_t row = 0; row < sizes.size(); ++row) {
        // A logarithm's error is that of its number, relative to the number. Its row has all the tokens.
        const double size = ours.values[i].dtype == kFp32 ? static_cast<double>(tokens_) / 16 : sizes[row] + typical;
        if (const double error = std::sqrt(errors[row] / size); !(error <= allowed))
          return fmt::format("row {} of {} is off by {:.2g} of its size", row, names[i], error);
      }
    }
    for (const Results& results : {theirs, ours}) backend_.run(op::Zero{results.values.front()});
    const bool is_contained = std::ranges::max(bench_.squared_distances(theirs.surroundings, ours.surroundings)) == 0;
    return is_contained ? "" : fmt::format("it wrote outside {}", names.front());
  }

 private:
  Tensor of_heads() { return bench_.allocate({kFp32, pass_.q_cols / pass_.head_size, tokens_}); }

  Tensor random(const char* name, int64_t period, int64_t cols, int64_t stride, double most = 1) {
    const Tensor tensor = bench_.allocate({pass_.dtype, tokens_, cols}, stride);
    bench_.repeat(tensor, random_matrix(name, pass_.dtype, period, cols, most).view());
    return tensor;
  }

  Backend& backend_;
  const Pass& pass_;
  Bench bench_{backend_};
  std::vector<op::Segment> segments_;
  int64_t tokens_;
  op::Attention attention_;
  op::AttentionForward forward_;
  Tensor out_gradient_;
  Tensor scratch_;
};

// Nothing if the vendor leaves the pass. Else what is wrong, which may be empty.
std::optional<std::string> try_pass(Backend& backend, VendorAttention& vendor, const Pass& pass, int64_t bucket) {
  try {
    AttentionTrial trial(backend, pass, bucket);
    const int64_t before = vendor.passes();
    vendor.set_use(VendorAttention::Use::kOnTrial);
    const AttentionTrial::Results theirs = trial.run();
    if (vendor.passes() == before) return std::nullopt;
    const AttentionTrial::Results again = trial.run();
    vendor.set_use(VendorAttention::Use::kOff);
    const bool repeats = trial.are_equal(again, theirs);
    const std::string difference = trial.difference(theirs, trial.run());
    return difference.empty() && !repeats ? kNotRepeatable : difference;
  } catch (const Error& failure) {
    return failure.what();
  }
}

}  // namespace

void VendorTrials::add(const Operation& operation) {
  if (const auto* forward = std::get_if<op::AttentionForward>(&operation)) {
    const op::Attention& attention = forward->attention;
    if (!attention.q.empty() && attention.pages.empty() && !attention.decodes())
      passes_.insert(pass_of(attention, forward->out, false));
  } else if (const auto* backward = std::get_if<op::AttentionBackward>(&operation);
             backward != nullptr && !backward->out.empty()) {
    Pass pass = pass_of(backward->attention, backward->out, true);
    pass.q_gradient_stride = backward->q_gradient.stride;
    pass.out_gradient_stride = backward->out_gradient.stride;
    passes_.insert(pass);
  }
}

VendorTrials::Outcome VendorTrials::run(Backend& backend, VendorAttention& vendor, int64_t longest_text) const {
  Outcome outcome;
  for (const Pass& pass : passes_) {
    for (int64_t bucket = VendorAttention::bucket_of(1); bucket <= VendorAttention::bucket_of(longest_text);
         bucket *= 2) {
      const std::optional<std::string> fault = try_pass(backend, vendor, pass, bucket);
      vendor.set_use(VendorAttention::Use::kOff);
      const std::string name = fmt::format("the {} pass with heads of {} over {} tokens",
                                           pass.backward ? "backward" : "forward", pass.head_size, bucket);
      if (!fault) {  // Longer texts would fare no better.
        if (outcome.refused++ == 0) outcome.refusal = fmt::format("{} or more, since {}", name, vendor.refusal());
        break;
      }
      if (!fault->empty()) return {.fault = fmt::format("in {}, {}", name, *fault)};
      ++outcome.passed;
    }
  }
  return outcome;
}

}  // namespace preftune::cases
