// What is known of each thread while events are attached to running processes.
//
// A thread that is born meanwhile may both inherit events and be given its own. The table says
// which threads were born, and which of a thread's events to believe. All zeros is an empty one.
#pragma once

#include "perf/api.h"
#include "records.h"

#define TID_LIMIT (1u << 22)  // the kernel's PID_MAX_LIMIT

// Both are indexed by tid, and only their pages that are written take up memory.
struct thread_table {
    uint8_t *rounds;  // the latest round of attaching that has sampled it; NULL while there is one
    uint8_t *births;  // PM_WAS_BORN and PM_GAVE_BIRTH; NULL unless they are watched
};

// Prepares for samples from a round of attaching.
int thread_table_add_round(struct thread_table *table, uint8_t round);
void thread_table_forget_rounds(struct thread_table *table);

// Takes note of a sample, and returns whether a later round samples its thread too.
static inline bool thread_table_is_duplicate(struct thread_table *table, uint32_t tid,
                                             uint8_t round) {
    if (!table->rounds || tid >= TID_LIMIT || round == PM_NO_ROUND)
        return false;
    if (round > table->rounds[tid])
        table->rounds[tid] = round;
    return round < table->rounds[tid];
}

void thread_table_take_event(struct thread_table *table, const struct pm_entry *entry);

// As pm_drain_watch_births and pm_drain_take_births.
int thread_table_watch_births(struct thread_table *table, bool on);
uint8_t thread_table_take_births(struct thread_table *table, uint32_t tid);

void thread_table_deinit(struct thread_table *table);
