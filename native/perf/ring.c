#include "perf/ring.h"

#include <errno.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// Above any record we ask for, with a LOST in front: an MMAP2 with the longest path, or a sample
// with a copy of its stack.
#define LARGEST_MAP_EVENT (PATH_MAX + 256)
#define LARGEST_SAMPLE (UINT16_MAX + 256)
#define NO_USER 65535  // the -1 of 16-bit uids

// Rings count against the locked memory of the real user, up to 516 KiB for each CPU. io_uring,
// MSG_ZEROCOPY and AF_XDP hold that against the limits of all of the user's processes. So for the
// one call, root's thread has a real uid that no user is given.
static void *map_ring(int fd, size_t size) {
    bool has_switched = getuid() == 0 && geteuid() == 0 && !syscall(SYS_setresuid, NO_USER, -1, -1);
    // Mapped writable, the kernel respects the tail and counts what it drops.
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    int error = errno;
    if (has_switched && syscall(SYS_setresuid, 0, -1, -1))
        abort();  // the kernel is out of memory, and the thread must not go on as another
    errno = error;
    return bytes;
}

int ring_init(struct ring *ring, int fd, size_t size, uint32_t cpu, enum pm_ring kind) {
    size_t page = (size_t)getpagesize();
    if (size < page || (size & (size - 1)))
        return -EINVAL;
    uint8_t *bytes = map_ring(fd, page + size);
    if (bytes == MAP_FAILED)
        return -errno;
    *ring = (struct ring){
        .control = (void *)bytes, .data = bytes + page, .size = size, .cpu = cpu, .kind = kind};
    return 0;
}

void ring_deinit(struct ring *ring) {
    munmap(ring->control, (size_t)getpagesize() + ring->size);
    buffer_deinit(&ring->unwrapped);
    buffer_deinit(&ring->message);
}

// Acquire: on arm64 the records could otherwise be read before the head that announces them.
static uint64_t published_head(const struct ring *ring) {
    return __atomic_load_n(&ring->control->data_head, __ATOMIC_ACQUIRE);
}

void ring_refresh(struct ring *ring) {
    ring->head = published_head(ring);
}

static const void *contiguous(struct ring *ring, size_t at, size_t size) {
    size_t before_end = ring->size - at;
    if (size <= before_end)
        return ring->data + at;
    buffer_clear(&ring->unwrapped);
    buffer_add(&ring->unwrapped, ring->data + at, before_end);
    buffer_add(&ring->unwrapped, ring->data, size - before_end);
    return ring->unwrapped.failed ? NULL : ring->unwrapped.bytes;
}

bool ring_peek(struct ring *ring, uint64_t *malformed) {
    uint64_t unread = ring->head - ring->tail;
    if (!unread)
        return false;
    // A header never wraps, since sizes are multiples of eight.
    size_t at = ring->tail & (ring->size - 1);
    const struct perf_event_header *header = (const void *)(ring->data + at);
    // A sample starts with id, ip, pid and tid, time. Any other record ends with pid and tid, time,
    // id.
    size_t size = header->size;
    size_t min_size = header->type == PERF_RECORD_SAMPLE ? 40 : 32;
    bool sound = unread <= ring->size && size >= min_size && size % 8 == 0 && size <= unread;
    if (!sound || !(ring->record = contiguous(ring, at, size))) {
        // With no size to trust there is no next record to find.
        ++*malformed;
        ring->tail = ring->head & ~7ull;
        ring->head = ring->tail;
        return false;
    }
    const uint64_t *words = (const uint64_t *)ring->record;
    ring->time_ns = header->type == PERF_RECORD_SAMPLE ? words[4] : words[size / 8 - 2];
    return true;
}

static bool was_full(const struct ring *ring, uint64_t tail) {
    uint64_t used = published_head(ring) - tail;
    size_t largest = ring->kind == PM_RING_OF_MAP_EVENTS ? LARGEST_MAP_EVENT : LARGEST_SAMPLE;
    return used && used + largest > ring->size;
}

bool ring_is_full(const struct ring *ring) {
    return was_full(ring, ring->released);
}

bool ring_is_nearly_full(const struct ring *ring) {
    return published_head(ring) - ring->released > ring->size / 4 * 3;
}

bool ring_release(struct ring *ring) {
    uint64_t before = ring->released;
    // Release: our reads must be done before the kernel may overwrite them.
    if (ring->tail != before)
        __atomic_store_n(&ring->control->data_tail, ring->tail, __ATOMIC_RELEASE);
    ring->released = ring->tail;
    return was_full(ring, before);
}
