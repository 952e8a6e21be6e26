#include "nn/context_parallel.h"

namespace preftune::nn {
namespace {

int64_t width_of(const std::vector<Range>& runs) {
  int64_t width = 0;
  for (const Range run : runs) width += run.size();
  return width;
}

}  // namespace

// The two sides of an all-to-all, each with a dense tensor for every member. This rank's own is the same on both.
struct ContextParallel::Parts {
  std::vector<Tensor> of_tokens;  // [this rank's tokens, the member's columns]
  std::vector<Tensor> of_heads;   // [the member's tokens, this rank's columns]
  std::vector<Buffer> memory;
};

ContextParallel::Parts ContextParallel::parts_of(const Tensor& of_tokens, const Tensor& of_heads,
                                                 const Columns& columns) const {
  Parts both;
  for (int member = 0; member < parts(); ++member) {
    both.of_heads.push_back(of_heads.slice_rows(split(of_heads.rows, parts(), member)));
    if (member != rank())
      both.memory.push_back(device_->empty(of_tokens.dtype, of_tokens.rows, width_of(columns(member))));
    both.of_tokens.push_back(member == rank() ? both.of_heads.back() : both.memory.back());
  }
  return both;
}

Buffer ContextParallel::room_for_heads(const Tensor& of_tokens, const Columns& columns) const {
  if (!is_divided()) return Buffer::borrow(of_tokens);
  return device_->empty(of_tokens.dtype, of_tokens.rows * parts(), width_of(columns(rank())));
}

Buffer ContextParallel::to_heads(const Tensor& of_tokens, const Columns& columns) const {
  Buffer of_heads = room_for_heads(of_tokens, columns);
  if (!is_divided()) return of_heads;
  const Parts both = parts_of(of_tokens, of_heads, columns);
  for (int member = 0; member < parts(); ++member) {
    for (Range place; const Range run : columns(member)) {
      place = {place.end, place.end + run.size()};
      device_->run(op::Copy{both.of_tokens[member].slice_cols(place), of_tokens.slice_cols(run)});
    }
  }
  group_->device().all_to_all(both.of_heads, both.of_tokens);
  return of_heads;
}

void ContextParallel::to_tokens(const Tensor& of_tokens, const Tensor& of_heads, const Columns& columns) const {
  if (!is_divided()) return;
  const Parts both = parts_of(of_tokens, of_heads, columns);
  group_->device().all_to_all(both.of_tokens, both.of_heads);
  std::vector<int64_t> filled(columns(0).size());  // For each run, the end of what earlier members have written.
  for (int member = 0; member < parts(); ++member) {
    int64_t place = 0;
    for (size_t index = 0; const Range run : columns(member)) {
      const auto part = [&](Range some) { return both.of_tokens[member].slice_cols(some.shifted(place - run.begin)); };
      const Range shared = intersect(run, {0, filled[index]});
      const Range fresh{shared.end, run.end};
      if (!shared.empty())
        device_->run(op::Scale{.out = of_tokens.slice_cols(shared), .in = part(shared), .accumulate = true});
      device_->run(op::Copy{of_tokens.slice_cols(fresh), part(fresh)});
      filled[index] = std::max(filled[index], run.end);
      place += run.size();
      ++index;
    }
  }
}

}  // namespace preftune::nn
