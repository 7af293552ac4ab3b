// Numbers distinct byte strings from 0, in order of arrival. All zeros is an empty table.
//
// A table is used either with `intern`, or with `intern_fixed` and one size of key.
#pragma once

#include "base/buffer.h"
#include "base/hash.h"

struct intern_slot {
    uint32_t hash, number_plus_one;
};

struct intern {
    struct buffer keys;  // end to end
    struct buffer ends;  // a uint32_t for each key: where it ends. Empty if their size is fixed
    struct intern_slot *slots;
    uint32_t count, slot_count;
    bool failed;  // for want of memory, some numbers given since the last clear were 0 instead
};

uint32_t intern(struct intern *table, const void *key, size_t size);
const void *intern_key(const struct intern *table, uint32_t number, size_t *size);
// Appends the count, any ends, and the keys.
void intern_write(const struct intern *table, struct buffer *to);
void intern_clear(struct intern *table);
void intern_deinit(struct intern *table);

// Adds a key that is known to be new. It is for `intern` and `intern_fixed` alone.
uint32_t intern_add(struct intern *table, const void *key, size_t size, uint32_t hash);

static inline uint64_t intern_mix(uint64_t hash, const uint8_t *bytes, size_t size) {
    uint64_t word = 0;
    memcpy(&word, bytes, size);
    return fibonacci_hash((hash << 23 | hash >> 41) ^ word);
}

// The rest are for keys of one size. Inlined with a constant one, they need neither a call to
// compare keys nor a look at `ends`.
#define INTERN_INLINE static inline __attribute__((always_inline))

INTERN_INLINE uint32_t intern_fixed_hash(const void *key, size_t size) {
    uint64_t mixed = 0;
    for (size_t at = 0; at < size; at += 8)
        mixed = intern_mix(mixed, (const uint8_t *)key + at, size - at < 8 ? size - at : 8);
    return (uint32_t)(mixed >> 32);
}

// Finds a key's number, if it has one.
INTERN_INLINE bool intern_find(const struct intern *table, const void *key, size_t size,
                               uint32_t *number) {
    uint32_t hash = intern_fixed_hash(key, size);
    uint32_t mask = table->slot_count - 1;
    for (uint32_t at = hash & mask; table->count && table->slots[at].number_plus_one;
         at = (at + 1) & mask) {
        *number = table->slots[at].number_plus_one - 1;
        if (table->slots[at].hash == hash && !memcmp(table->keys.bytes + *number * size, key, size))
            return true;
    }
    return false;
}

// Numbers a key as `intern` does.
INTERN_INLINE uint32_t intern_fixed(struct intern *table, const void *key, size_t size) {
    uint32_t number;
    if (intern_find(table, key, size, &number))
        return number;
    return intern_add(table, key, size, intern_fixed_hash(key, size));
}
