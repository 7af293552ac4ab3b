#include "format/callers.h"

#define WORD sizeof(uint64_t)
#define LARGEST (64 << 20)  // far above what a writer makes

static void write_stacks(const struct intern *stacks, struct intern *frames, struct buffer *to) {
    const uint64_t *words = (const uint64_t *)stacks->keys.bytes;
    for (size_t i = 0, before = 0, start = 0; i < stacks->count; i++) {
        size_t end = ((const uint32_t *)stacks->ends.bytes)[i] / WORD;
        size_t shared = 0;
        size_t max_shared = end - start < start - before ? end - start : start - before;
        while (shared < max_shared && words[end - 1 - shared] == words[start - 1 - shared])
            shared++;
        if (!buffer_reserve(to, (2 + end - start) * LONGEST_VARINT))
            return;
        uint8_t *out = put_varint(to->bytes + to->size, shared);
        out = put_varint(out, end - start - shared);
        for (size_t at = start; at < end - shared; at++)
            out = put_varint(out, intern_fixed(frames, &words[at], WORD));
        to->size = (size_t)(out - to->bytes);
        before = start;
        start = end;
    }
}

void callers_write(const struct intern *stacks, struct intern *frames, struct buffer *to) {
    buffer_add_u32(to, stacks->count);
    size_t size_at = to->size;
    buffer_add_u32(to, 0);
    write_stacks(stacks, frames, to);
    uint32_t size = (uint32_t)(to->size - size_at - sizeof size);
    to->failed |= stacks->failed;
    if (!to->failed)
        memcpy(to->bytes + size_at, &size, sizeof size);
    intern_write(frames, to);
    intern_clear(frames);
}

bool callers_read(struct span *from, struct buffer *ends, struct buffer *keys) {
    uint32_t count, size, frame_count;
    struct span numbers, frames;
    if (!take_u32(from, &count) || !take_u32(from, &size) || !take_span(from, size, &numbers) ||
        !take_u32(from, &frame_count) || !take_span(from, frame_count * WORD, &frames))
        return false;
    for (uint64_t depth = 0, shared, own, frame; count--; depth = shared + own) {
        if (!take_varint(&numbers, &shared) || !take_varint(&numbers, &own) || shared > depth ||
            own > size || keys->size + (shared + own) * WORD > LARGEST ||
            !buffer_reserve(keys, (shared + own) * WORD))
            return false;
        uint8_t *to = keys->bytes + keys->size;
        memcpy(to + own * WORD, to - shared * WORD, shared * WORD);
        for (uint64_t i = 0; i < own; i++) {
            if (!take_varint(&numbers, &frame) || frame >= frame_count)
                return false;
            memcpy(to + i * WORD, frames.at + frame * WORD, WORD);
        }
        keys->size += (shared + own) * WORD;
        buffer_add_u32(ends, (uint32_t)keys->size);
    }
    return !ends->failed;
}
