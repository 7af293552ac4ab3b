// A growing run of bytes. All zeros is an empty one.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the store is little-endian, and structures are written to it as they lie in memory"
#endif

struct buffer {
    uint8_t *bytes;
    size_t size, room;
    bool failed;  // something was left out for want of memory; check before using the bytes
};

static inline bool buffer_reserve(struct buffer *b, size_t more) {
    if (b->bytes && b->room - b->size >= more)
        return true;
    size_t room = 2 * (b->size + more) + 64;
    uint8_t *bytes = realloc(b->bytes, room);
    if (!bytes) {
        b->failed = true;
        return false;
    }
    b->bytes = bytes;
    b->room = room;
    return true;
}

static inline void buffer_add(struct buffer *b, const void *bytes, size_t size) {
    if (!size || !buffer_reserve(b, size))
        return;
    memcpy(b->bytes + b->size, bytes, size);
    b->size += size;
}

static inline void buffer_add_u32(struct buffer *b, uint32_t value) {
    buffer_add(b, &value, sizeof value);
}

static inline void buffer_add_u64(struct buffer *b, uint64_t value) {
    buffer_add(b, &value, sizeof value);
}

enum { LONGEST_VARINT = 10 };

// Writes an LEB128 number, and returns where it ends.
static inline uint8_t *put_varint(uint8_t *to, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        *to++ = (uint8_t)value | 0x80;
    *to++ = (uint8_t)value;
    return to;
}

static inline void buffer_add_varint(struct buffer *b, uint64_t value) {
    if (buffer_reserve(b, LONGEST_VARINT))
        b->size = (size_t)(put_varint(b->bytes + b->size, value) - b->bytes);
}

// Gives back the spare room of a buffer that will seldom grow.
static inline void buffer_trim(struct buffer *b) {
    uint8_t *bytes = b->size ? realloc(b->bytes, b->size) : NULL;
    if (bytes)
        *b = (struct buffer){bytes, b->size, b->size, b->failed};
}

static inline void buffer_clear(struct buffer *b) {
    b->size = 0;
    b->failed = false;
}

static inline void buffer_deinit(struct buffer *b) {
    free(b->bytes);
    *b = (struct buffer){0};
}

// Frees one that may hold secrets, as a copy of a stack may.
static inline void buffer_wipe(struct buffer *b) {
    if (b->bytes)
        explicit_bzero(b->bytes, b->size);
    buffer_deinit(b);
}
