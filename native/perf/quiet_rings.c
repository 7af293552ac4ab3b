// Reads rings that seldom have anything, and that no sample has to be ordered against.
#include <errno.h>

#include "perf/ring.h"

struct pm_quiet_rings {
    struct buffer rings, records;
};

struct pm_quiet_rings *pm_quiet_rings_new(void) {
    return calloc(1, sizeof(struct pm_quiet_rings));
}

void pm_quiet_rings_free(struct pm_quiet_rings *all) {
    for (size_t at = 0; at < all->rings.size; at += sizeof(struct ring))
        ring_deinit((struct ring *)(all->rings.bytes + at));
    buffer_deinit(&all->rings);
    buffer_deinit(&all->records);
    free(all);
}

int pm_quiet_rings_add(struct pm_quiet_rings *all, int fd, size_t size) {
    struct ring ring;
    if (!buffer_reserve(&all->rings, sizeof ring))
        return -ENOMEM;
    int error = ring_init(&ring, fd, size, 0, PM_RING_OF_MAP_EVENTS);
    if (!error)
        buffer_add(&all->rings, &ring, sizeof ring);
    return error;
}

const void *pm_quiet_rings_take(struct pm_quiet_rings *all, size_t *size, bool *has_lost) {
    uint64_t malformed = 0;
    *has_lost = false;
    buffer_clear(&all->records);
    for (size_t at = 0; at < all->rings.size; at += sizeof(struct ring)) {
        struct ring *ring = (struct ring *)(all->rings.bytes + at);
        for (ring_refresh(ring); ring_peek(ring, &malformed); ring_skip(ring))
            buffer_add(&all->records, ring->record, ring->record->size);
        *has_lost |= ring_release(ring);
    }
    *has_lost |= malformed || all->records.failed;
    *size = all->records.size;
    return all->records.bytes;
}
