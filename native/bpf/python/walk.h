// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The state of one sample's walk, which outlasts each of its steps, and how the walk ends.
#pragma once

#include "common/messages.h"
#include "common/tasks.h"

#define KEEP_SAMPLE 1

// A loop that did all the work would take the verifier seconds. So each step does a little, and
// goes on by a tail call. The kernel allows a sample 32 of those.
enum step { SEARCH, FIND_THREAD, TAKE_FRAMES };

// The parts of a code object's name, file and line table that go into its key.
struct excerpts {
    u64 name[24], file[16], lines[24];
};

// The characters of a str, or the content of a bytes.
struct text {
    u64 address, size, width;
};

struct walk {
    u64 faults;  // not 0 once a read has failed
    u64 mm, stamp;
    u64 hints[4], hints_left, searches;

    u64 start;  // of the interpreter's segment
    struct pm_python_build build;
    u64 thread_pointer;
    u64 interpreter, thread;  // the next to look at

    u64 frame, cframe;  // the next to take
    u64 steps, mark;    // to find a cycle by
    u64 frame_words[16];

    u64 seed, described_bytes;
    u64 code_type;
    u64 code, key;  // the latest frame's
    u64 code_words[32], header_words[5];
    struct text name, file, lines;
    struct excerpts excerpts, zeros;

    struct pm_python_stack stack;
};

BPF_PERCPU_ARRAY(walks, struct walk, 1);
BPF_PROG_ARRAY(steps, 3);
BPF_PERF_OUTPUT(messages);
BPF_ARRAY(settings, u32, 2);
BPF_ARRAY(for_samples, u32, 1);  // 0 in the copies that hooks have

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

INLINE void read_user(struct walk *w, void *to, u64 size, u64 address) {
    w->faults |= bpf_probe_read_user(to, size, (void *)address);
}

INLINE u64 user_word(struct walk *w, u64 address) {
    u64 value;
    read_user(w, &value, sizeof value, address);
    return value;
}

// A member of a structure that has been copied into these words.
#define MEMBER(type, words, offset) \
    (*(type *)((u8 *)(words) + ((offset) & (sizeof(words) - sizeof(type)))))

// Sends the frames that have been taken. Those of a stack that went wrong are not to be trusted.
static int send_stack(void *ctx, struct walk *w, u64 shortfall) {
    int is_cut = shortfall == PM_TOO_DEEP || shortfall == PM_NO_ROOM;
    if (shortfall && !is_cut)
        w->stack.count = 0;
    w->stack.shortfall = shortfall;
    u64 count = opaque(w->stack.count);
    if (count <= PM_MAX_PYTHON_FRAMES && (count || shortfall || w->stack.missed)) {
        u64 header = (u8 *)w->stack.frames - &w->stack.message;
        messages.perf_submit(ctx, &w->stack.message, header + count * sizeof *w->stack.frames);
    }
    return KEEP_SAMPLE;
}
