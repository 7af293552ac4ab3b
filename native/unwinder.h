// The stage between the rings and the store, which turns a copy of a stack into callers.
//
// A sample whose rules are all known is unwound where it lies, in the ring. Any other waits, with its
// map and its copy, and those after it wait behind it, to keep their order. All zeros is one that is off.
#pragma once

#include "code_maps.h"
#include "rule_cache.h"
#include "walk.h"

struct unwinder {
    bool is_on;
    struct machine machine;
    struct code_maps maps;
    struct rule_cache cache;
    struct buffer callers;

    struct waiter *first, *last, *spent;
    uint64_t waiting, waiting_data, waiting_bytes, most_bytes;
    bool is_urgent;  // a sample waits for the code of a process that may soon be gone
    struct pm_stack_counts counts;
};

void unwinder_start(struct unwinder *unwinder);
// Returns whether the sample can be stored now. If so, its callers last until the next call.
bool unwinder_take(struct unwinder *unwinder, struct pm_sample *sample, struct user_state *state);
// The next of those that waited, likewise. One that is older than `overdue_ns`, or for which there is no
// more room, keeps the callers that the known rules lead to.
const struct pm_sample *unwinder_next(struct unwinder *unwinder, uint64_t overdue_ns);
// Once more rules are known. It tries the oldest few, whose rules mostly serve the rest too, and returns
// whether it finished any.
bool unwinder_retry(struct unwinder *unwinder);
// When its questions should be asked. They are cheaper by the batch.
uint64_t unwinder_batch_due_ns(const struct unwinder *unwinder);
void unwinder_deinit(struct unwinder *unwinder);
