// The stage between the rings and the store, which turns a copy of a stack into callers.
//
// A sample whose rules are all known is unwound where it lies, in the ring. Any other waits, with
// its map and its copy, and those after it wait behind it, to keep their order. All zeros is one
// that is off, and then it only names a JVM's frames.
#pragma once

#include "format/api.h"
#include "java/crossing.h"
#include "unwind/code_maps.h"
#include "unwind/rule_cache.h"
#include "unwind/walk.h"
#include "unwind/weave.h"

struct unwinder {
    bool is_on;
    struct machine machine;
    struct code_maps maps;
    struct rule_cache cache;
    struct weaver weaver;
    struct java_stage java;
    struct buffer callers, bounds;

    struct waiter *first, *last, *spent;
    uint64_t waiting, waiting_data, waiting_bytes, peak_bytes;
    bool must_hurry;      // the owner sets this, while samples are to be stored as they come
    bool is_due;          // the owner sets this, for what waits to be asked about at once
    bool is_urgent;       // a sample waits for the code of a process that may soon be gone
    uint64_t jvm_due_ns;  // when to ask, if a sample waits for a JVM; or 0
    struct pm_stack_counts counts;
};

void unwinder_start(struct unwinder *unwinder);
// Unwinds a sample, or holds it. Returns whether it can be stored now. If so, its callers last
// until the next call. `stack` has the frames of the thread's interpreter, and may be NULL.
bool unwinder_take(struct unwinder *unwinder, struct pm_sample *sample, struct user_state *state,
                   const struct runtime_stack *stack);
// Returns the next held sample that can be stored, or NULL. One that is older than `overdue_ns`, or
// for which there is no more room, keeps the callers that the known rules lead to.
const struct pm_sample *unwinder_next(struct unwinder *unwinder, uint64_t overdue_ns);
// Tries the oldest held samples again, once more rules are known. Their rules mostly serve the rest
// too. Returns whether it finished any.
bool unwinder_retry(struct unwinder *unwinder);
// Returns when its requests should be sent. They are cheaper by the batch.
uint64_t unwinder_batch_due_ns(const struct unwinder *unwinder);
void unwinder_deinit(struct unwinder *unwinder);
