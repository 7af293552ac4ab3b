// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Sends the current thread's registers and a copy of its stack to the ring of stacks.
#pragma once

#include "common/records.h"

BPF_PERF_OUTPUT(small_stacks);
BPF_PERF_OUTPUT(medium_stacks);
BPF_PERF_OUTPUT(large_stacks);

// `size` is that of the occasion and of what follows it. Returns whether there was room.
static int send_stack(void *ctx, struct pm_occasion *occasion, u64 size) {
    if (occasion->depth - 1 < PM_SMALL_STACK)
        return !small_stacks.perf_submit(ctx, occasion, size);
    if (occasion->depth - 1 < PM_MEDIUM_STACK)
        return !medium_stacks.perf_submit(ctx, occasion, size);
    return !large_stacks.perf_submit(ctx, occasion, size);
}
