// Puts an interpreter's frames among a sample's native ones, each run of them where the evaluator
// that is running it is. All zeros is a weaver that has learnt nothing.
#pragma once

#include "format/api.h"
#include "unwind/code_maps.h"

struct runtime_frame {
    uint64_t word;    // as it is stored
    uint64_t anchor;  // with `ends_run`: an address in its evaluator's native frame, or 0
    bool ends_run;
};

// An interpreter's frames, innermost first. The last ends a run.
struct runtime_stack {
    uint64_t context;  // the marker that precedes its words
    uint64_t evaluator, evaluator_size;
    uint32_t count;
    bool is_cut;     // its outer frames are missing
    bool has_stubs;  // generated code that calls the evaluator only repeats a frame
    struct runtime_frame frames[];
};

static inline size_t runtime_stack_size(uint32_t count) {
    return sizeof(struct runtime_stack) + count * sizeof(struct runtime_frame);
}

// Where a sample's native frames lie on its stack. Frame N of user space reaches from the Nth of
// these up to the next. One that is 0, or is missing, is not known.
struct frame_bounds {
    const uint64_t *at;
    size_t count;
};

enum { EVALUATOR_CALL_BITS = 8 };

struct weaver {
    // Calls that have been seen to enter an evaluator. By those its cold part is known, which lies
    // apart and may have no symbol.
    uint64_t evaluator_calls[1 << EVALUATOR_CALL_BITS];
    struct buffer natives, callers;
};

// Gives the sample callers that hold both, and that last until the next call. `map` may be NULL.
void weave(struct weaver *weaver, struct pm_sample *sample, const struct runtime_stack *stack,
           struct frame_bounds bounds, const struct code_map *map);
void weaver_deinit(struct weaver *weaver);
