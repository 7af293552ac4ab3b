// The reading end of one perf_event ring.
#pragma once

#include <linux/perf_event.h>

#include "base/buffer.h"
#include "perf/api.h"
#include "records.h"

struct ring {
    struct perf_event_mmap_page *control;
    const uint8_t *data;
    uint64_t size;
    uint64_t head, tail;  // the part being read; both only ever grow
    uint64_t released;    // the tail as the kernel knows it
    uint32_t cpu;
    enum pm_ring kind;
    bool has_overflowed;  // for the owner, between two releases
    struct buffer unwrapped;

    // The record at the tail, after a successful ring_peek. It is aligned to eight bytes.
    const struct perf_event_header *record;
    uint64_t time_ns;

    // For the sink: the latest map event that it took from here, and the id of the event that wrote
    // it.
    struct pm_entry latest;
    uint64_t latest_id;
    // Likewise: the message that was the last record, if it was of a stack, and its thread.
    struct buffer message;
    uint32_t message_tid;
    uint64_t stack_ns;  // the time of its latest stack from the probe
};

int ring_init(struct ring *ring, int fd, size_t size, uint32_t cpu, enum pm_ring kind);
void ring_deinit(struct ring *ring);

// Learns how far the kernel has written.
void ring_refresh(struct ring *ring);
// Finds the record at the tail. What makes no sense is skipped and counted in `malformed`.
bool ring_peek(struct ring *ring, uint64_t *malformed);
static inline void ring_skip(struct ring *ring) {
    ring->tail += ring->record->size;
}
// Gives what was read back to the kernel. Returns whether, since the last release, the ring was
// ever too full to take one more record.
bool ring_release(struct ring *ring);
bool ring_is_full(const struct ring *ring);
bool ring_is_nearly_full(const struct ring *ring);
static inline bool ring_is_half_full(const struct ring *ring) {
    return ring->head - ring->released > ring->size / 2;
}
