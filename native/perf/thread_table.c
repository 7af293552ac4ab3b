#include "perf/thread_table.h"

#include <errno.h>
#include <stdlib.h>

int thread_table_add_round(struct thread_table *table, uint8_t round) {
    if (!round || round == PM_NO_ROUND || table->rounds)
        return 0;
    table->rounds = calloc(TID_LIMIT, 1);
    return table->rounds ? 0 : -ENOMEM;
}

void thread_table_forget_rounds(struct thread_table *table) {
    free(table->rounds);
    table->rounds = NULL;
}

static void forget_round(struct thread_table *table, uint32_t tid) {
    // Reading first leaves the table's untouched pages unallocated.
    if (table->rounds && tid < TID_LIMIT && table->rounds[tid])
        table->rounds[tid] = 0;
}

static void add_birth(struct thread_table *table, uint64_t tid, uint8_t what) {
    if (table->births && tid < TID_LIMIT)
        table->births[tid] |= what;
}

void thread_table_take_event(struct thread_table *table, const struct pm_entry *entry) {
    if (entry->kind == PM_FORK || entry->kind == PM_EXEC || entry->kind == PM_EXIT)
        forget_round(table, entry->tid);
    if (entry->kind == PM_FORK) {
        add_birth(table, entry->tid, PM_WAS_BORN);
        add_birth(table, entry->values[PM_PARENT_TID], PM_GAVE_BIRTH);
    }
}

int thread_table_watch_births(struct thread_table *table, bool on) {
    free(table->births);
    table->births = on ? calloc(TID_LIMIT, 1) : NULL;
    return on && !table->births ? -ENOMEM : 0;
}

uint8_t thread_table_take_births(struct thread_table *table, uint32_t tid) {
    uint8_t what = table->births && tid < TID_LIMIT ? table->births[tid] : 0;
    if (what)
        table->births[tid] = 0;
    return what;
}

void thread_table_deinit(struct thread_table *table) {
    free(table->rounds);
    free(table->births);
}
