// Tries a group's collectives before a job relies on them.
#pragma once

#include <string_view>

#include "backend/backend.h"

namespace preftune::inline backend {

// Collective. Each member gives `count` values to each kind of collective. Throws Error, with `remedy`, on a member
// that gets a wrong result.
void check_collectives(Group& group, Backend& backend, int rank, int size, int64_t count, std::string_view remedy);

// The same for the all-to-all, which is apart because NCCL takes buffers for every pair of members.
void check_all_to_all(Group& group, Backend& backend, int rank, int size, int64_t count, std::string_view remedy);

// A new NCCL group is checked with messages of up to this size.
inline constexpr int64_t kCheckedCollectiveBytes = int64_t{4} << 20;

// Collective. Runs each kind of collective once on so many bytes of zeros, and waits for them.
void warm_up_collectives(Group& group, Backend& backend, int rank, int size, int64_t bytes);

}  // namespace preftune::inline backend
