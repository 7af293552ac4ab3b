// The sampling events, by the id that their records bear. All zeros is an empty table.
#pragma once

#include "base/buffer.h"

struct sampling_event {
    uint64_t id;
    uint64_t period;  // 0 if each sample has its own
    double scale;     // for its periods, when the PMU is multiplexed
    uint32_t fields;
    uint16_t number;  // as samples are stored with it
    uint8_t round;    // of attaching
};

struct event_table {
    struct buffer events;  // sorted by id
    size_t latest;         // the index of the last that was found
};

int event_table_add(struct event_table *table, struct sampling_event event);
// Returns NULL for an unknown id.
struct sampling_event *event_table_find(struct event_table *table, uint64_t id);
void event_table_deinit(struct event_table *table);
