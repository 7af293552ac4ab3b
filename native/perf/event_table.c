#include "perf/event_table.h"

#include <errno.h>

int event_table_add(struct event_table *table, struct sampling_event event) {
    if (!buffer_reserve(&table->events, sizeof event))
        return -ENOMEM;
    struct sampling_event *events = (struct sampling_event *)table->events.bytes;
    size_t at = table->events.size / sizeof event;
    for (; at && events[at - 1].id > event.id; at--)
        events[at] = events[at - 1];
    events[at] = event;
    table->events.size += sizeof event;
    return 0;
}

static int compare_id(const void *id, const void *event) {
    uint64_t a = *(const uint64_t *)id;
    uint64_t b = ((const struct sampling_event *)event)->id;
    return (a > b) - (a < b);
}

struct sampling_event *event_table_find(struct event_table *table, uint64_t id) {
    struct sampling_event *events = (struct sampling_event *)table->events.bytes;
    if (!events)
        return NULL;
    if (events[table->latest].id == id)
        return &events[table->latest];
    size_t count = table->events.size / sizeof *events;
    struct sampling_event *found = bsearch(&id, events, count, sizeof *events, compare_id);
    if (found)
        table->latest = (size_t)(found - events);
    return found;
}

void event_table_deinit(struct event_table *table) {
    buffer_deinit(&table->events);
    table->latest = 0;
}
