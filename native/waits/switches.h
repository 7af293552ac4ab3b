// Follows waits without BPF, by the kernel's records of each switch. Where it is allowed, a sample
// with a stack comes before each switch away. There is no telling when a thread was woken, or by
// whom.
#pragma once

#include "perf/unsampled.h"
#include "waits/wait_stage.h"

// All zeros is one that is off.
struct switches {
    uint64_t price_ns, paid_ns;
    uint64_t account[2];  // a struct wait_account, for all the threads
};

void switches_take_stack(struct wait_stage *stage, struct pm_sample sample,
                         const struct user_state *state);
void switches_take_out(struct wait_stage *stage, struct on_cpu thread, bool is_preempted);
void switches_take_in(struct switches *switches, struct wait_stage *stage, struct on_cpu thread);
// Takes a thread to have been waiting since a time, unless it is known to be or has run since.
void switches_assume_wait(struct wait_stage *stage, struct on_cpu thread, uint8_t state);
// Stores every wait that has lasted so long, up to a time.
void switches_store_pieces(struct wait_stage *stage, uint64_t shortest_ns, uint64_t until_ns);
// Gives up the waits that go on, since the record of their end may have been lost.
void switches_forget_waits(struct wait_stage *stage);
