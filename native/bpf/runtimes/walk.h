// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The state of one walk of a thread's frames, and how it ends.
//
// This, code.h, frames.h and threads.h use no map or helper, so that runtimes/resting.c can read a
// thread that is not running with the very code that the verifier has checked.
#pragma once

#include "../common/arithmetic.h"
#include "../common/messages.h"

// Whoever includes this defines these. The first three return 0, or else a negative error.
static long copy_from_target(void *to, u64 size, u64 address);
static long copy_own(void *to, u64 size, const void *from);
static long send_message(void *ctx, void *message, u64 size);
static u64 *described_slot(u64 key);  // which holds the key if that code has been described
static struct pm_description *room_for_description(void);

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

INLINE void read_user(struct walk *w, void *to, u64 size, u64 address) {
    w->faults |= copy_from_target(to, size, address);
}

INLINE u64 user_word(struct walk *w, u64 address) {
    u64 value;
    read_user(w, &value, sizeof value, address);
    return value;
}

// A member of a structure that has been copied into these words.
#define MEMBER(type, words, offset) \
    (*(type *)((u8 *)(words) + ((offset) & (sizeof(words) - sizeof(type)))))

// Begins a walk, once `start` and `build` are set.
INLINE void begin_walk(struct walk *w, u32 uid, u64 epoch, u64 thread_pointer) {
    __builtin_memset(&w->stack, 0, __builtin_offsetof(struct pm_python_stack, frames));
    w->stack.message = PM_PYTHON_STACK;
    w->stack.minor = w->build.minor;
    w->stack.uid = uid;
    w->stack.evaluator = w->start + w->build.evaluator;
    w->stack.evaluator_size = w->build.evaluator_size;
    // Keys are a user's own, so nobody can give a name to another's code, or learn one.
    w->seed = mix(mix(MIXER, uid), epoch);
    w->faults = w->thread = w->steps = w->mark = w->described_bytes = 0;
    w->code = w->code_type = ~0ull;
    w->thread_pointer = thread_pointer;
    // It is 0 before the runtime is initialised, and until then its page may not be there.
    w->interpreter = user_word(w, w->start + w->build.runtime + w->build.layout.first_interpreter);
}

// Sends the frames that have been taken. Those of a stack that went wrong are not to be trusted.
INLINE void send_frames(void *ctx, struct walk *w, u64 shortfall) {
    int is_cut = shortfall == PM_TOO_DEEP || shortfall == PM_NO_ROOM;
    if (shortfall && !is_cut)
        w->stack.count = 0;
    w->stack.shortfall = shortfall;
    u64 count = opaque(w->stack.count);
    if (count <= PM_MAX_PYTHON_FRAMES && (count || shortfall || w->stack.missed)) {
        u64 header = (u8 *)w->stack.frames - &w->stack.message;
        send_message(ctx, &w->stack.message, header + count * sizeof *w->stack.frames);
    }
}
