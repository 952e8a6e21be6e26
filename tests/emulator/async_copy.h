// cp.async at its least forgiving: the target is poisoned when the copy starts, and written only by the wait that
// covers it.
#pragma once

namespace preftune::emulator {

// For the running thread.
void start_copy(void* to, const void* from, int bytes, int read_bytes);
void commit_copies();
void wait_for_copies(int pending_groups);

// In the running block.
bool has_copies_in_flight();

// For the end of a block, when the next one is about to get its shared memory.
void expect_no_copies_in_flight();

}  // namespace preftune::emulator
