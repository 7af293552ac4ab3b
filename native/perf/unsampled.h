// Measures the CPU time that a clock's per-thread events do not sample. All zeros is one that is
// off.
//
// Such an event starts a new period in each thread, so a short thread is never sampled, and an
// ordinary user's is silent in the kernel. The kernel's switch records tell how long each thread
// really ran. What its samples do not stand for is stored beside them, as records whose ip is
// PM_UNSAMPLED.
#pragma once

#include "base/intern.h"
#include "format/api.h"

struct unsampled {
    bool is_on;
    uint16_t event;
    uint64_t period_ns;
    struct buffer running;  // by CPU: which thread has it, and since when
    struct intern threads;
    struct buffer balances;  // one for each of `threads`
    int64_t debt_ns;         // by which the samples of threads that have exited exceeded their time
    uint64_t flushed_ns;
    struct buffer records;  // struct pm_sample. The owner stores them, and empties it
};

// A thread that is on a CPU at a time.
struct on_cpu {
    uint32_t cpu, pid, tid;
    uint64_t time_ns;
};

void unsampled_see_running(struct unsampled *unsampled, struct on_cpu thread);
void unsampled_see_switch_out(struct unsampled *unsampled, struct on_cpu thread);
void unsampled_see_exit(struct unsampled *unsampled, struct on_cpu thread);
void unsampled_see_sample(struct unsampled *unsampled, const struct pm_sample *sample);
// Forgets who has a CPU, after records were lost.
void unsampled_forget_cpu(struct unsampled *unsampled, uint32_t cpu);
// Makes records of what live threads have gathered. Unless it is the last time, each keeps back the
// period that its next sample will stand for.
void unsampled_flush(struct unsampled *unsampled, uint64_t time_ns, bool is_last);
void unsampled_deinit(struct unsampled *unsampled);
