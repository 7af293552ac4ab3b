// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Finds the sampled thread's PyThreadState, by its pthread_self. That needs neither the GIL nor
// thread-local storage, and holds in any pid namespace and after a fork.
#pragma once

#include "walk.h"

// An evaluator's entry frame lies this close to its cframe.
#define NEAR 512

#ifdef TARGET_aarch64
#define LARGEST_DESCRIPTOR 3072  // struct pthread lies just below the thread pointer
#else
#define LARGEST_DESCRIPTOR 0
#endif

INLINE int is_own_thread(struct walk *w, u64 thread) {
    u64 distance = w->thread_pointer - user_word(w, thread + w->build.layout.thread_id);
    return (distance <= LARGEST_DESCRIPTOR) | (w->thread_pointer == PM_ONLY_THREAD);
}

// Goes to a thread state's innermost frame, which is 0 if it has none. Returns any shortfall.
//
// An evaluator of 3.11 or 3.12 links its cframe in before it fills it, so for a moment that holds
// what an earlier call left there.
INLINE u64 enter_thread(struct walk *w, u64 thread) {
    const struct pm_python_layout *layout = &w->build.layout;
    w->cframe = layout->thread_cframe ? user_word(w, thread + layout->thread_cframe) : 0;
    if (!layout->thread_cframe || layout->thread_frame) {
        w->frame = user_word(w, thread + layout->thread_frame);
    } else {
        w->frame = user_word(w, w->cframe + layout->cframe_frame);
        if (w->build.minor == 12 && w->frame - w->cframe + NEAR < 2 * NEAR) {
            u64 outer = user_word(w, w->cframe + layout->cframe_previous);
            w->frame = user_word(w, outer + layout->cframe_frame);
        }
    }
    int is_popped = w->frame && w->build.minor == 11 &&
                    w->frame == user_word(w, thread + layout->thread_stack_top) &&
                    (u8)user_word(w, w->frame + layout->frame_entry);
    return is_popped ? PM_HALF_BUILT : w->faults ? PM_UNREADABLE : 0;
}

// Looks at the next thread state, or else goes on to the next interpreter, which there must be.
// Returns the state if it is this thread's, or 0.
INLINE u64 try_next_thread(struct walk *w) {
    u64 thread = w->thread;
    if (thread) {
        w->thread = user_word(w, thread + PM_PY_THREAD_NEXT);
        return is_own_thread(w, thread) ? thread : 0;
    }
    w->thread = user_word(w, w->interpreter + w->build.layout.first_thread);
    w->interpreter = user_word(w, w->interpreter + w->build.layout.next_interpreter);
    return 0;
}

// Returns the thread state of an earlier sample, if it is still this thread's and in the list, or
// 0.
INLINE u64 recall_thread(struct walk *w, u64 thread) {
    const struct pm_python_layout *layout = &w->build.layout;
    if (!thread || user_word(w, w->interpreter + layout->next_interpreter))
        return 0;
    u64 previous = user_word(w, thread + PM_PY_THREAD_PREVIOUS);
    u64 link = previous ? previous + PM_PY_THREAD_NEXT : w->interpreter + layout->first_thread;
    return user_word(w, link) == thread && is_own_thread(w, thread) ? thread : 0;
}
