// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The calls that have begun and not yet ended, by task.
//
// Adding an entry and deleting it are a good part of what the probe costs a call. So a thread
// keeps its entry until it exits, for as long as that leaves half of the table free.
#pragma once

#include "calls.h"

#define MAX_KEPT 4096

BPF_HASH(calls, u64, struct call, 2 * MAX_KEPT);
BPF_ARRAY(kept, s64, 1);

INLINE int count_kept(s64 more) {
    u32 first = 0;
    s64 *count = kept.lookup(&first);
    if (!count || *count + more > MAX_KEPT)
        return 0;
    __sync_fetch_and_add(count, more);
    return 1;
}

// Records that a call has begun. Returns whether there was room.
INLINE int open_call(u64 task, struct call *call) {
    struct call *entry = calls.lookup(&task);
    if (entry) {
        call->is_kept = entry->is_kept;
        *entry = *call;
        return 1;
    }
    call->is_kept = call->name != PM_CALL_OTHER && count_kept(1);
    if (!calls.update(&task, call))
        return 1;
    count_kept(-(s64)call->is_kept);
    return 0;
}

INLINE struct call *call_of(u64 task) {
    struct call *call = calls.lookup(&task);
    return call && call->mm ? call : 0;
}

INLINE void close_call(u64 task, struct call *call) {
    if (call->is_kept)
        call->mm = 0;
    else
        calls.delete(&task);
}

INLINE void forget_thread(u64 task) {
    struct call *call = calls.lookup(&task);
    if (!call)
        return;
    count_kept(-(s64)call->is_kept);
    calls.delete(&task);
}
