// Takes the kernel's records in time order, and routes each to the stages that want it.
#pragma once

#include "drain/budgets.h"
#include "drain/hot_pages.h"
#include "drain/notices.h"
#include "drain/output.h"
#include "perf/event_table.h"
#include "perf/overlays.h"
#include "perf/ring.h"
#include "perf/thread_table.h"
#include "perf/unsampled.h"
#include "runtimes/stage.h"
#include "unwind/held_stacks.h"
#include "unwind/unwinder.h"
#include "waits/switches.h"

struct sink {
    struct event_table events;
    struct thread_table threads;
    struct overlays overlays;
    struct budgets budgets;
    struct runtime_stage runtimes;
    struct held_stacks held_stacks;
    struct wait_stage waits;
    struct switches switches;
    struct unwinder unwinder;
    struct unsampled unsampled;
    struct notices notices;
    struct hot_pages hot_pages;
    struct output output;

    struct pm_progress counts;  // only those of losses, cgroup migrations and map stacks
    uint64_t time_ns;           // as far as it has got
    uint64_t launch_ns;         // the latest fork or executable file mapping
    uint64_t active_ns;         // the latest map event, or sample that could have made a notice
    bool wakes_tracker;         // for a reason other than a written block; the owner resets this
};

// Takes the record at the ring's tail.
void sink_take(struct sink *sink, struct ring *ring);
// Takes what the unwinder has finished, and whatever it holds from before `overdue_ns`.
void sink_take_unwound(struct sink *sink, uint64_t overdue_ns);
// The `store` of its wait_stage.
void sink_store_wait(void *sink, struct pm_sample record, struct user_state state,
                     const struct buffer *message);
// As unsampled_flush, and takes the records that it makes.
void sink_flush_unsampled(struct sink *sink, uint64_t time_ns, bool is_last);
// Returns the counters of every stage but the output.
struct pm_progress sink_report(const struct sink *sink);
void sink_deinit(struct sink *sink);
