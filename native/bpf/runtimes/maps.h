// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Gives a walk its maps and helpers, and the steps in which it is made.
#pragma once

#include "common/tasks.h"
#include "walk.h"

#define KEEP_SAMPLE 1
#define DESCRIBED_SLOTS 131072
#define THREAD_SLOTS 16384

// A loop that did all the work would take the verifier seconds. So each step does a little, and
// goes on by a tail call. The kernel allows a sample 32 of those.
enum step { SEARCH, FIND_THREAD, TAKE_FRAMES };

BPF_PERCPU_ARRAY(walks, struct walk, 1);
BPF_PROG_ARRAY(steps, 3);
BPF_PERF_OUTPUT(messages);
BPF_ARRAY(settings, u32, 2);
BPF_ARRAY(for_samples, u32, 1);              // 0 in the copies that hooks have
BPF_ARRAY(described, u64, DESCRIBED_SLOTS);  // keys, by their low bits
BPF_PERCPU_ARRAY(descriptions, struct pm_description, 1);
BPF_ARRAY(thread_states, u64, THREAD_SLOTS);  // by tid: where it was last found

static u64 is_for_samples(void) {
    u32 first = 0;
    u32 *value = for_samples.lookup(&first);
    return value ? *value : 0;
}

static struct walk *this_walk(void) {
    u32 first = 0;
    return walks.lookup(&first);
}

static u64 setting(u32 index) {
    u32 *value = settings.lookup(&index);
    return value ? *value : 0;
}

static u64 *last_thread_state(void) {
    u32 slot = (u32)bpf_get_current_pid_tgid() % THREAD_SLOTS;
    return thread_states.lookup(&slot);
}

static long copy_from_target(void *to, u64 size, u64 address) {
    return bpf_probe_read_user(to, size, (void *)address);
}

static long copy_own(void *to, u64 size, const void *from) {
    return bpf_probe_read_kernel(to, size, from);
}

static long send_message(void *ctx, void *message, u64 size) {
    return messages.perf_submit(ctx, message, size);
}

static u64 *described_slot(u64 key) {
    u32 slot = key % DESCRIBED_SLOTS;
    return described.lookup(&slot);
}

static struct pm_description *room_for_description(void) {
    u32 first = 0;
    return descriptions.lookup(&first);
}

static int end_walk(void *ctx, struct walk *w, u64 shortfall) {
    send_frames(ctx, w, shortfall);
    return KEEP_SAMPLE;
}
