// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// What the recorder and the BPF program that follows waits tell each other. None of it is stored.
#pragma once

#include <stdint.h>

// Every wait this long is recorded whole, unless the budget has raised the threshold.
enum { PM_LOWEST_THRESHOLD_NS = 1000000 };
enum { PM_KERNEL_DEPTH = 48, PM_PLACE_BITS = 16 };

// The program's only setting.
struct pm_wait_settings {
    uint64_t price_ns;     // of a stack, in the machine's budget. While it is 0, nothing is done
    uint64_t since_ns;     // for a thread that a scan is the first to find waiting
    uint64_t shortest_ns;  // of the waits that a scan lists
    uint64_t cgroup_id;
    uint64_t own_pid;  // whose waits are left out, since recording them would cause more
};

// What is kept of a thread.
struct pm_waiter {
    // Of its present wait. The first is 0 while it runs, and the second while it sleeps.
    uint64_t since_ns, woken_ns;
    uint64_t switches;  // the kernel's count of its switches, during that wait or the next
    uint64_t sleeps;    // its count of the voluntary ones, if that wait is a sleep. 0 once woken
    uint32_t waker_pid, waker_tid;  // of one whose stack was not taken
    uint8_t state;                  // while it sleeps
    uint8_t flags;                  // PM_WAIT_BEGAN_EARLIER and PM_WAIT_INTERRUPTED
    uint8_t is_long;                // so its sleep is to be recorded whole
    uint8_t is_listed;              // by a scan, so all of it is
    uint32_t account;               // its process's

    // See bpf/waits/choice.h.
    uint64_t review_ns, to_point_ns, stratum_ns, past_point_ns, widest_ns;
    uint64_t longest_ns, longest_at_ns;
};

// A place in the table of threads: see bpf/waits/places.h.
struct pm_place {
    uint64_t task;
    uint32_t claims;
    uint16_t number;
    uint16_t has_displaced;  // some task whose home this is has had to go elsewhere
    struct pm_waiter waiter;
};

// A wait has two parts: up to when the thread is woken, and from then until it has a CPU.
enum { PM_ASLEEP, PM_QUEUED, PM_WAIT_PARTS };
enum { PM_WHOLE = -1 };  // in the place of a weight

// A wait that has ended.
struct pm_wait {
    uint64_t times_ns[PM_WAIT_PARTS + 1];  // the bounds of its parts
    int64_t weights_ns[PM_WAIT_PARTS];     // 0 for a part that is left out
    uint64_t threshold_ns;
    uint32_t other_pid, other_tid;  // as in pm_waiter or, with a waker's stack, the waiter's
    uint8_t state, flags;
    uint8_t has_user_stack;
    uint8_t is_new_thread;  // which has no callers yet
    uint32_t kernel_depth;
};

// This follows the pm_occasion of a wait or of a waking. The kernel's frames are cut to their
// depth.
struct pm_wait_report {
    struct pm_wait wait;
    uint64_t kernel[PM_KERNEL_DEPTH];
};

// A thread that a scan has found waiting.
struct pm_resting {
    uint64_t since_ns, thread_pointer;
    uint32_t pid, tid, uid, cpu;
    uint32_t place;
    uint32_t depth;  // of its stack in bytes, or 0 if that is not known
    uint32_t kernel_depth;
    uint64_t registers[34];  // the start of its struct pt_regs
    uint64_t kernel[PM_KERNEL_DEPTH];
};
