// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Finds the sampled thread's PyThreadState, by its pthread_self. That needs neither the GIL nor
// thread-local storage, and holds in any pid namespace and after a fork.
#pragma once

#include "walk.h"

#define THREAD_SLOTS 16384
#define ONLY_THREAD 1  // in the place of a thread pointer
// An evaluator's entry frame lies this close to its cframe.
#define NEAR 512

#ifdef TARGET_aarch64
#define LARGEST_DESCRIPTOR 3072  // struct pthread lies just below the thread pointer
#else
#define LARGEST_DESCRIPTOR 0
#endif

BPF_ARRAY(thread_states, u64, THREAD_SLOTS);  // by tid: where it was last found

static u64 *last_thread_state(void) {
    u32 slot = (u32)bpf_get_current_pid_tgid() % THREAD_SLOTS;
    return thread_states.lookup(&slot);
}

// arm64 saves the register only at a context switch, and a new program may have had none.
INLINE u64 thread_pointer_of(u64 task) {
    u64 pointer = word(task + AT_task_struct_thread + AT_THREAD_POINTER);
    u32 threads = half(word(task + AT_task_struct_signal) + AT_signal_struct_live);
    return !pointer && threads == 1 ? ONLY_THREAD : pointer;
}

INLINE int is_own_thread(struct walk *w, u64 thread) {
    u64 distance = w->thread_pointer - user_word(w, thread + w->build.layout.thread_id);
    return (distance <= LARGEST_DESCRIPTOR) | (w->thread_pointer == ONLY_THREAD);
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

// Returns the thread state of the last sample, if it is still this thread's and in the list, or 0.
INLINE u64 recall_thread(struct walk *w) {
    const struct pm_python_layout *layout = &w->build.layout;
    u64 *last = last_thread_state();
    u64 thread = last ? *last : 0;
    if (!thread || user_word(w, w->interpreter + layout->next_interpreter))
        return 0;
    u64 previous = user_word(w, thread + PM_PY_THREAD_PREVIOUS);
    u64 link = previous ? previous + PM_PY_THREAD_NEXT : w->interpreter + layout->first_thread;
    return user_word(w, link) == thread && is_own_thread(w, thread) ? thread : 0;
}
