// The stage that pairs each sample with what BPF has read of its runtime. All zeros is one that is
// off.
#pragma once

#include "perf/ring.h"
#include "runtimes/python_stacks.h"
#include "unwind/walk.h"

struct runtime_stage {
    bool is_on;
    struct functions functions;  // of every runtime
    struct python_stacks python;
    struct buffer deep_stack;  // of a JVM
    int settings_fd;           // of the BPF program
    uint32_t epoch;
    uint64_t epoch_ns;  // when it began
};

// Takes the message at the ring's tail. Returns false if it is malformed.
bool runtime_stage_take(struct runtime_stage *stage, struct ring *ring);
// Returns the frames in a sample's message, or NULL if it has none. They last until the next call.
// The owner then stores their untold functions. A JVM's message goes into `state` instead.
const struct runtime_stack *runtime_stage_stack(struct runtime_stage *stage,
                                                const struct buffer *message,
                                                const struct pm_sample *sample,
                                                struct user_state *state);
void runtime_stage_deinit(struct runtime_stage *stage);
// Ends a chain of unchecked frame pointers at any word that could bring in another user's names.
void cut_at_forged_marker(struct pm_sample *sample);
