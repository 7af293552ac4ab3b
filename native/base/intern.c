#include "base/intern.h"

#define SPARSE_SLOTS (1 << 12)

// Hashes four words at a time, since each multiplication must wait for the last of its own chain.
static uint32_t hash_of(const uint8_t *key, size_t size) {
    uint64_t a = size;
    uint64_t b = 1;
    uint64_t c = 2;
    uint64_t d = 3;
    for (; size >= 32; key += 32, size -= 32) {
        a = intern_mix(a, key, 8);
        b = intern_mix(b, key + 8, 8);
        c = intern_mix(c, key + 16, 8);
        d = intern_mix(d, key + 24, 8);
    }
    for (; size >= 8; key += 8, size -= 8)
        a = intern_mix(a, key, 8);
    while (size--)
        a = intern_mix(a, key++, 1);
    uint64_t others[] = {b, c, d};
    for (int i = 0; i < 3; i++)
        a = intern_mix(a, (const uint8_t *)&others[i], 8);
    return (uint32_t)(a >> 32);
}

// Each collision is a branch mispredicted, so a table is kept sparse for as long as it fits a
// cache.
static bool is_crowded(const struct intern *table) {
    return (table->slot_count < SPARSE_SLOTS ? 16 : 2) * table->count >= table->slot_count;
}

static bool grow(struct intern *table) {
    uint32_t count = table->slot_count ? 2 * table->slot_count : 64;
    struct intern_slot *slots = calloc(count, sizeof *slots);
    if (!slots)
        return false;
    for (uint32_t i = 0; i < table->slot_count; i++) {
        if (!table->slots[i].number_plus_one)
            continue;
        uint32_t at = table->slots[i].hash & (count - 1);
        while (slots[at].number_plus_one)
            at = (at + 1) & (count - 1);
        slots[at] = table->slots[i];
    }
    free(table->slots);
    table->slots = slots;
    table->slot_count = count;
    return true;
}

const void *intern_key(const struct intern *table, uint32_t number, size_t *size) {
    const uint32_t *ends = (const uint32_t *)table->ends.bytes;
    uint32_t start = number ? ends[number - 1] : 0;
    *size = ends[number] - start;
    return table->keys.bytes + start;
}

uint32_t intern_add(struct intern *table, const void *key, size_t size, uint32_t hash) {
    if ((is_crowded(table) && !grow(table)) || table->keys.size + size > UINT32_MAX ||
        !buffer_reserve(&table->keys, size)) {
        table->failed = true;
        return 0;
    }
    uint32_t mask = table->slot_count - 1;
    uint32_t at = hash & mask;
    while (table->slots[at].number_plus_one)
        at = (at + 1) & mask;
    buffer_add(&table->keys, key, size);
    table->slots[at] = (struct intern_slot){hash, ++table->count};
    return table->count - 1;
}

uint32_t intern(struct intern *table, const void *key, size_t size) {
    uint32_t hash = hash_of(key, size);
    uint32_t mask = table->slot_count - 1;
    uint32_t count = table->count;
    for (uint32_t at = hash & mask; count && table->slots[at].number_plus_one;
         at = (at + 1) & mask) {
        if (table->slots[at].hash != hash)
            continue;
        uint32_t number = table->slots[at].number_plus_one - 1;
        size_t known_size;
        const void *known = intern_key(table, number, &known_size);
        if (known_size == size && (!size || !memcmp(known, key, size)))
            return number;
    }
    if (!buffer_reserve(&table->ends, sizeof(uint32_t))) {
        table->failed = true;
        return 0;
    }
    uint32_t number = intern_add(table, key, size, hash);
    if (table->count > count)
        buffer_add_u32(&table->ends, (uint32_t)table->keys.size);
    return number;
}

void intern_write(const struct intern *table, struct buffer *to) {
    buffer_add_u32(to, table->count);
    buffer_add(to, table->ends.bytes, table->ends.size);
    buffer_add(to, table->keys.bytes, table->keys.size);
    to->failed |= table->failed;
}

void intern_clear(struct intern *table) {
    if (table->count)
        memset(table->slots, 0, table->slot_count * sizeof *table->slots);
    buffer_clear(&table->keys);
    buffer_clear(&table->ends);
    table->count = 0;
    table->failed = false;
}

void intern_deinit(struct intern *table) {
    buffer_deinit(&table->keys);
    buffer_deinit(&table->ends);
    free(table->slots);
    *table = (struct intern){0};
}
