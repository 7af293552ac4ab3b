// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reads the sampled thread's Python frames, which are on the heap and so cannot be read later, and
// what jvms.h says of Java. The unmap probe passes each sample to `begin`. Each of its hooks that
// takes a stack has a copy.
//
// It only reads, and only pages that are there. The loader defines AT_<struct>_<member>, PAGE_BYTES
// and TARGET_<machine>.

#define BPF_LICENSE GPL

#include "common/user_threads.h"
#include "frames.h"
#include "interpreters.h"
#include "jvms.h"
#include "threads.h"

// What one step does.
#define PLACES 12
#define THREADS 256
#define FRAMES 32
// How many steps of one sample may search.
#define SEARCHES 12

// Goes on from a thread state that has frames.
static int read_thread(void *ctx, struct walk *w, u64 thread) {
    u64 *last = last_thread_state();
    if (last)
        *last = thread;
    w->thread = 0;
    w->stack.is_joined = w->stack.count > 0;
    steps.call(ctx, TAKE_FRAMES);
    return end_walk(ctx, w, PM_TOO_MANY_THREADS);
}

// Goes on from the process's interpreter.
static int read_interpreter(void *ctx, struct walk *w, struct process *process, u64 task) {
    begin_walk(w, bpf_get_current_uid_gid(), setting(PM_PYTHON_EPOCH), thread_pointer_of(task));
    w->stack.missed = process->missed * is_for_samples();
    process->missed -= w->stack.missed;
    if (w->build.shortfall)
        return end_walk(ctx, w, w->build.shortfall);
    if (!w->interpreter)
        return end_walk(ctx, w, 0);
    u64 *last = last_thread_state();
    u64 thread = recall_thread(w, last ? *last : 0);
    if (thread && !enter_thread(w, thread) && w->frame) {
        w->interpreter = 0;
        return read_thread(ctx, w, thread);
    }
    w->faults = 0;
    steps.call(ctx, FIND_THREAD);
    return KEEP_SAMPLE;
}

int begin(void *ctx) {
    u64 task = bpf_get_current_task();
    struct walk *w = this_walk();
    struct process *process = process_of(task);
    if (!w || !process || half(task + AT_task_struct_flags) & RUNS_NO_USER_CODE)
        return KEEP_SAMPLE;
    read_jvm(ctx, task);
    w->mm = mm_of(task);
    note_sample(w, process, task);
    if (recall_interpreter(w, process))
        return read_interpreter(ctx, w, process, task);
    if (prepare_search(w, process, task))
        steps.call(ctx, SEARCH);
    return count_missed(process);
}

int search(void *ctx) {
    u64 task = bpf_get_current_task();
    struct walk *w = this_walk();
    struct process *process = process_of(task);
    if (!w || !process)
        return KEEP_SAMPLE;
    enum outcome outcome = GO_ON;
    ROLLED
    for (int i = 0; i < PLACES && outcome == GO_ON; i++)
        outcome = search_one_place(w, process);
    if (outcome == FOUND)
        return read_interpreter(ctx, w, process, task);
    if (outcome == GO_ON && ++w->searches < SEARCHES)
        steps.call(ctx, SEARCH);
    return count_missed(process);
}

// A thread has a state in each interpreter that it runs, and the newest interpreter comes first.
int find_thread(void *ctx) {
    struct walk *w = this_walk();
    if (!w)
        return KEEP_SAMPLE;
    u64 own = 0;
    ROLLED
    for (int i = 0; i < THREADS && !own; i++) {
        if (!w->thread && !w->interpreter)
            return end_walk(ctx, w, w->faults ? PM_UNREADABLE : 0);
        own = try_next_thread(w);
    }
    if (own) {
        u64 shortfall = enter_thread(w, own);
        if (shortfall)
            return end_walk(ctx, w, shortfall);
        // The state of a thread that has yet to start has its maker's id, and no frames.
        if (w->frame)
            return read_thread(ctx, w, own);
    }
    steps.call(ctx, FIND_THREAD);
    return end_walk(ctx, w, PM_TOO_MANY_THREADS);
}

int take_frames(void *ctx) {
    struct walk *w = this_walk();
    if (!w)
        return KEEP_SAMPLE;
    u64 shortfall = 0;
    ROLLED
    for (int i = 0; i < FRAMES && w->frame && !shortfall; i++)
        shortfall = opaque(take_frame(ctx, w));
    if (!shortfall && w->frame) {
        steps.call(ctx, TAKE_FRAMES);
        shortfall = PM_TOO_DEEP;
    }
    if (!shortfall)
        shortfall = leave_thread(w);
    if (!shortfall && w->interpreter) {
        steps.call(ctx, FIND_THREAD);
        shortfall = PM_TOO_DEEP;
    }
    if (shortfall)
        end_short_run(w);
    return end_walk(ctx, w, shortfall);
}
