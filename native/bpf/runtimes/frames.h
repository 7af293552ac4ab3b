// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Takes a thread's frames, one at a time, and marks where each call of the evaluator began.
//
//   3.9      each frame has an evaluator, of which nothing is known
//   3.10     each frame has an evaluator, whose CFrame is on the C stack
//   3.11     an evaluator runs frames up to one that `is_entry`, and has a _PyCFrame
//   3.12 on  an evaluator puts a frame of its own into the chain, which is on the C stack
#pragma once

#include "code.h"
#include "walk.h"

#define INSTRUCTION_BYTES 2
#define REFERENCE_TAGS 7  // from 3.14

INLINE struct pm_python_frame *latest_frame(struct walk *w) {
    return &w->stack.frames[(w->stack.count - 1) & (PM_MAX_PYTHON_FRAMES - 1)];
}

// Ends the latest frame's run, unless an evaluator that has no frames lies between.
INLINE void end_run(struct walk *w, u64 anchor) {
    struct pm_python_frame *frame = latest_frame(w);
    frame->anchor |= anchor * (1 - frame->ends_run);
    frame->ends_run = 1;
}

// Copies the next frame, and goes on to its caller. Returns whether it is an evaluator's own.
INLINE int read_frame(struct walk *w) {
    const struct pm_python_layout *layout = &w->build.layout;
    u64 frame = w->frame;
    read_user(w, w->frame_words, layout->frame_size & 127, frame);
    w->frame = MEMBER(u64, w->frame_words, layout->frame_previous);
    u64 owner = MEMBER(u8, w->frame_words, layout->frame_entry);
    if (!(is_less(11, w->build.minor) & is_less(PM_PY_OWNED_BY_C - 1, owner)))
        return 0;
    end_run(w, frame);
    return 1;
}

// Ends a run before 3.12, and goes on to the outer evaluator's cframe. Returns any shortfall.
INLINE u64 leave_cframe(struct walk *w) {
    const struct pm_python_layout *layout = &w->build.layout;
    end_run(w, w->cframe);
    if (!w->cframe)
        return 0;
    w->cframe = user_word(w, w->cframe + layout->cframe_previous);
    if (w->build.minor == 10)
        return 0;
    return user_word(w, w->cframe + layout->cframe_frame) == w->frame ? 0 : PM_HALF_BUILT;
}

// Brent's method: a cycle comes back to the mark, which moves ever more seldom.
INLINE int has_come_round(struct walk *w) {
    if (w->frame == w->mark)
        return 1;
    w->steps++;
    if (!(w->steps & (w->steps - 1)))
        w->mark = w->frame;
    return 0;
}

// Takes the next frame. Returns any shortfall.
static u64 take_frame(void *ctx, struct walk *w) {
    const struct pm_python_layout *layout = &w->build.layout;
    if (has_come_round(w))
        return PM_HALF_BUILT;
    // An evaluator's own frame does not use up a turn.
    if (read_frame(w) && (!w->frame || read_frame(w)))
        return 0;
    if (w->stack.count >= PM_MAX_PYTHON_FRAMES)
        return PM_TOO_DEEP;
    u64 code = MEMBER(u64, w->frame_words, layout->frame_code) & ~REFERENCE_TAGS;
    u64 shortfall = code == w->code ? 0 : identify(ctx, w, code);
    if (shortfall)
        return shortfall;

    s64 offset;
    if (w->build.minor < 11) {
        offset = MEMBER(s32, w->frame_words, layout->frame_instruction);
        offset *= 1 + is_less(9, w->build.minor);
    } else {
        u64 length = w->code_words[PM_PY_OBJECT_SIZE / 8];
        // Such code is the interpreter's own, as that which calls __init__. Tracebacks omit it.
        if (MEMBER(u32, w->code_words, layout->code_first_traceable) >= length)
            return 0;
        offset = MEMBER(u64, w->frame_words, layout->frame_instruction) - code - layout->code_size;
        if ((u64)(offset + INSTRUCTION_BYTES) > (length + 1) * INSTRUCTION_BYTES)
            return PM_HALF_BUILT;
    }
    w->stack.count++;
    *latest_frame(w) = (struct pm_python_frame){.key = w->key, .offset = offset};
    u64 is_entry = is_less(0, MEMBER(u8, w->frame_words, layout->frame_entry));
    u64 minor = w->build.minor;
    return is_less(minor, 11) | (is_less(minor, 12) & is_entry) ? leave_cframe(w) : 0;
}

// Ends the run in which a walk has fallen short.
INLINE void end_short_run(struct walk *w) {
    end_run(w, w->build.minor == 11 ? w->cframe : 0);
}

// Checks that a thread's chain of frames has ended where one should. Returns any shortfall.
INLINE u64 leave_thread(struct walk *w) {
    // 3.10 links a frame and its CFrame in at different moments, so the two chains may be askew.
    if (w->build.minor == 10)
        w->stack.lacks_anchors |=
            !w->cframe || user_word(w, w->cframe + w->build.layout.cframe_previous);
    if (w->faults)
        return PM_UNREADABLE;
    return !w->stack.count || latest_frame(w)->ends_run ? 0 : PM_HALF_BUILT;
}
