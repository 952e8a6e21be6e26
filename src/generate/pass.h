// What the device computes at once while sampling: a prefill of prompts and appended turns, or a decode step with one
// token of each running sequence.
#pragma once

#include <span>
#include <vector>

#include "data/packing.h"
#include "generate/sampler.h"

namespace preftune::generate {

struct Pass {
  struct StateCopy {
    int32_t to = 0;
    int32_t from = 0;
  };

  bool decodes = false;
  std::vector<StateCopy> state_copies;  // To be made first: a sample starts from its prompt's state.
  data::PackedTokens tokens;
  std::vector<int32_t> sources;  // The packed tokens whose logits are needed.
  std::vector<Draw> draws;
  std::vector<int32_t> rows;  // For each draw, its source's place in `sources`.

  // Enters pages in the page table, and returns the slots by which this pass names their first `count` tokens.
  Range add_pages(std::span<const int32_t> pages, int64_t count);
  // Adds tokens that follow those in the slots `prefix` and then `earlier`, and go into the slots after those.
  void append(std::span<const int32_t> added, int32_t state_row, Range earlier, Range prefix = {});
  // Adds a draw from the logits of the last token.
  void draw_next(Draw draw);
};

}  // namespace preftune::generate
