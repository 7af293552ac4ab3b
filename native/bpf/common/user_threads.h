// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Finds a thread's stack and its own data, in user space.
#pragma once

#include "tasks.h"

#ifdef TARGET_aarch64
#define AT_THREAD_POINTER AT_thread_struct_uw
#else
#define AT_THREAD_POINTER AT_thread_struct_fsbase
#endif

// How much of its stack a thread is using, or 0 if that cannot be told. A C library puts a new
// thread's own data just above its stack.
INLINE u32 depth_of(u64 task, u64 sp) {
    const u64 deepest = 65536;
    u64 of_main = word(mm_of(task) + AT_mm_struct_start_stack) + sizeof(u64) - sp;
    u64 of_other = word(task + AT_task_struct_thread + AT_THREAD_POINTER) - sp;
    return of_main < deepest ? of_main : of_other < deepest ? of_other : 0;
}

// arm64 saves the register only at a context switch, and a new program may have had none.
INLINE u64 thread_pointer_of(u64 task) {
    u64 pointer = word(task + AT_task_struct_thread + AT_THREAD_POINTER);
    u32 threads = half(word(task + AT_task_struct_signal) + AT_signal_struct_live);
    return !pointer && threads == 1 ? PM_ONLY_THREAD : pointer;
}
