// Numbers distinct byte strings from 0, in order of arrival. All zeros is an empty table.
#pragma once

#include "buffer.h"

struct intern {
    struct buffer keys;  // end to end
    struct buffer ends;  // a uint32_t for each key: where it ends
    struct intern_slot *slots;
    uint32_t count, slot_count;
    bool failed;  // for want of memory, some numbers given since the last clear were 0 instead
};

uint32_t intern(struct intern *table, const void *key, size_t size);
const void *intern_key(const struct intern *table, uint32_t number, size_t *size);
// Appends the count, each key's end and the keys.
void intern_write(const struct intern *table, struct buffer *to);
void intern_clear(struct intern *table);
void intern_deinit(struct intern *table);
