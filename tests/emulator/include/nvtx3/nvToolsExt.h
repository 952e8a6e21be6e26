// Stands in for NVTX's header, so that the emulator hears of the program's phases as a profiler would.
#pragma once

#define NVTX_VERSION 3

// Each returns the depth of the range that it begins or ends.
int nvtxRangePushA(const char* message);
int nvtxRangePop();
