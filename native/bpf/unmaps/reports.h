// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Sends the reports. Every kind of hook uses these.
#pragma once

#include "../common/targets.h"
#include "identity.h"

#define WAKEUP_JIFFIES 25  // at most 0.25 s

BPF_PERF_OUTPUT(reports);
BPF_PERF_OUTPUT(wakeups);        // these wake the drain
BPF_ARRAY(last_wakeup, u64, 1);  // in jiffies
BPF_ARRAY(missed, u64, 1);       // how often `targets` or `calls` had no room

static void count_miss(void) {
    u32 first = 0;
    u64 *count = missed.lookup(&first);
    if (count)
        __sync_fetch_and_add(count, 1);
}

static void send(void *ctx, u16 kind, u16 flags, u64 *values) {
    struct pm_report report = {kind, flags};
    __builtin_memcpy(report.values, values, sizeof report.values);
    reports.perf_submit(ctx, &report, sizeof report);
}

#define SEND(kind, flags, ...)                  \
    do {                                        \
        u64 values_[PM_VALUES] = {__VA_ARGS__}; \
        send(ctx, kind, flags, values_);        \
    } while (0)

static void observe(void *ctx, u64 task, u64 mm, u16 occasion) {
    u64 values[PM_VALUES];
    u16 flags = read_identity(task, mm, values);
    send(ctx, PM_OBSERVED, flags | occasion, values);
}

#if UNDER_LOCK

// Wakes a drain that is idle. That costs an interrupt, so it is seldom, and the drain then stays
// alert for longer than the interval.
static void wake_drain(void *ctx) {
    u32 first = 0;
    _Static_assert(PM_WAKEUP == 0, "the key serves as the payload too");
    u64 *latest = last_wakeup.lookup(&first);
    u64 now = bpf_jiffies64();
    if (latest && now - *latest >= WAKEUP_JIFFIES && is_current_wanted() &&
        !wakeups.perf_submit(ctx, &first, sizeof first))
        *latest = now;
}

#endif
