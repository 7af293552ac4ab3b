// The stage that turns waits into records, one for each part that is kept.
//
// A wait that lasts may be stored in pieces, each up to a scan. The stage remembers how much of it
// has been, and leaves that out when it ends. All zeros, with `store` set, is a stage that has had
// none.
#pragma once

#include "base/span.h"
#include "unwind/held_stacks.h"
#include "waits/api.h"

struct waiting_thread {
    struct waiting_thread *next;
    uint32_t pid, tid;
    uint64_t since_ns, stored_ns;  // a wait that began then has been stored up to then
    struct held_stack *held;       // with BPF, only while its runtime's frames may yet come
    struct pm_wait wait;           // the one that is held

    // Without BPF.
    struct pm_waiter waiter;
    uint64_t switched_ns;
    uint32_t cpu;
};

struct wait_stage {
    // Gives a record its callers, and stores it.
    void (*store)(void *context, struct pm_sample record, struct user_state state,
                  const struct buffer *message);
    void *context;

    struct pm_scheduler scheduler;
    struct pm_wait_counts counts;
    struct waiting_thread **threads;  // chains, by tid
    struct buffer holders;            // the tids of those that may hold a stack from BPF
    struct buffer callers;
};

enum { WAITING_CHAINS = 8192 };

// Returns NULL if it is not there or, for the second, if there is no memory for it.
struct waiting_thread *waits_find(struct wait_stage *stage, uint32_t tid);
struct waiting_thread *waits_find_or_add(struct wait_stage *stage, uint32_t pid, uint32_t tid);

// Puts the kernel's frames, less the scheduler's, ahead of a sample's in user space, if it has any.
// The callers last until the next call.
void waits_add_kernel_frames(struct wait_stage *stage, struct pm_sample *sample,
                             const uint64_t *kernel, uint32_t depth);

// Corrects a state by the kernel's frames: its own locks sleep as I/O does.
uint8_t waits_true_state(const struct wait_stage *stage, uint8_t state, const uint64_t *kernel,
                         uint32_t depth);

// Takes the stack of a wait or of a waking from BPF, and holds it. Returns false if it is
// malformed.
bool waits_hold(struct wait_stage *stage, const struct pm_occasion *occasion, struct span rest,
                struct pm_sample sample, struct user_state state);
// Stores what a thread holds from BPF, since it has gone on to something else.
void waits_release(struct wait_stage *stage, uint32_t tid);
// Stores all that has been held since before a time.
void waits_release_older(struct wait_stage *stage, uint64_t time_ns);

// Stores the parts of a wait that has ended.
void waits_store_ended(struct wait_stage *stage, struct waiting_thread *thread,
                       const struct pm_wait *wait, const struct held_stack *stack);
// Stores what has yet to be of a wait that goes on, up to a time.
void waits_store_piece(struct wait_stage *stage, struct waiting_thread *thread,
                       const struct pm_waiter *waiter, uint64_t until_ns,
                       const struct held_stack *stack);

// Forgets a thread that has ended.
void waits_forget(struct wait_stage *stage, uint32_t tid);
void waits_deinit(struct wait_stage *stage);
