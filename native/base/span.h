// Bytes that are being read. Each function returns false if there are too few.
#pragma once

#include "base/buffer.h"

struct span {
    const uint8_t *at, *end;
};

static inline bool take_span(struct span *from, size_t size, struct span *part) {
    if (size > (size_t)(from->end - from->at))
        return false;
    *part = (struct span){from->at, from->at + size};
    from->at += size;
    return true;
}

static inline bool take_u32(struct span *from, uint32_t *value) {
    struct span part;
    return take_span(from, sizeof *value, &part) && memcpy(value, part.at, sizeof *value);
}

static inline bool take_varint(struct span *from, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && from->at < from->end; shift += 7) {
        uint8_t byte = *from->at++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}
