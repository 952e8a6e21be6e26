// Collectives over NCCL.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "cuda/multiprocessor_share.h"
#include "cuda/streams.h"

namespace preftune::cuda {

// Returns once a sum and a gather over the new group have come out right. `streams` are those of `backend`.
std::unique_ptr<Group> connect_nccl(Backend& backend, Streams& streams, MultiprocessorShare& share,
                                    const Rendezvous& rendezvous);

}  // namespace preftune::cuda
