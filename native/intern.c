#include "intern.h"

struct intern_slot {
    uint32_t hash, number_plus_one;
};

static uint32_t hash_of(const uint8_t *key, size_t size) {
    uint64_t hash = size, word;
    for (; size >= sizeof word; key += sizeof word, size -= sizeof word) {
        memcpy(&word, key, sizeof word);
        hash = ((hash << 23 | hash >> 41) ^ word) * 0x9e3779b97f4a7c15;
    }
    while (size--) hash = ((hash << 23 | hash >> 41) ^ *key++) * 0x9e3779b97f4a7c15;
    return (uint32_t)(hash >> 32);
}

static bool grow(struct intern *table) {
    uint32_t count = table->slot_count ? 2 * table->slot_count : 64;
    struct intern_slot *slots = calloc(count, sizeof *slots);
    if (!slots) return false;
    for (uint32_t i = 0; i < table->slot_count; i++) {
        if (!table->slots[i].number_plus_one) continue;
        uint32_t at = table->slots[i].hash & (count - 1);
        while (slots[at].number_plus_one) at = (at + 1) & (count - 1);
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

static uint32_t fail(struct intern *table) {
    table->failed = true;
    return 0;
}

uint32_t intern(struct intern *table, const void *key, size_t size) {
    if (2 * table->count >= table->slot_count && !grow(table)) return fail(table);
    uint32_t hash = hash_of(key, size), mask = table->slot_count - 1, at = hash & mask;
    for (; table->slots[at].number_plus_one; at = (at + 1) & mask) {
        if (table->slots[at].hash != hash) continue;
        uint32_t number = table->slots[at].number_plus_one - 1;
        size_t known_size;
        const void *known = intern_key(table, number, &known_size);
        if (known_size == size && (!size || !memcmp(known, key, size))) return number;
    }
    if (table->keys.size + size > UINT32_MAX || !buffer_reserve(&table->keys, size) ||
        !buffer_reserve(&table->ends, sizeof(uint32_t)))
        return fail(table);
    buffer_add(&table->keys, key, size);
    buffer_add_u32(&table->ends, (uint32_t)table->keys.size);
    table->slots[at] = (struct intern_slot){hash, ++table->count};
    return table->count - 1;
}

void intern_write(const struct intern *table, struct buffer *to) {
    buffer_add_u32(to, table->count);
    buffer_add(to, table->ends.bytes, table->ends.size);
    buffer_add(to, table->keys.bytes, table->keys.size);
    to->failed |= table->failed;
}

void intern_clear(struct intern *table) {
    if (table->count) memset(table->slots, 0, table->slot_count * sizeof *table->slots);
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
