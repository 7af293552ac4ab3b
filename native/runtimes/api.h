// The types that Python exchanges with runtimes/. drain/api.h has the calls.
#pragma once

#include "runtimes/messages.h"

// The CPython of one process.
struct pm_interpreter {
    uint64_t start;  // of the segment that its addresses count from
    struct pm_python_build build;
};

struct pm_runtime_counts {
    uint64_t stacks;  // that have the runtime's frames, though perhaps not all
    uint64_t shortfalls[PM_SHORTFALLS];
};
