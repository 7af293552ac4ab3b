// Plays the kernel's part against a drain, with files in memory for its rings and its output.
#pragma once

#include <assert.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "cases.h"
#include "drain/api.h"
#include "format/journal.h"

#define RINGS 4  // the last holds map events
#define MAP_RING (RINGS - 1)
#ifndef RING_SIZE
#define RING_SIZE (64 << 10)
#endif
#define ANY_KIND 0

static struct pm_drain *drain;
static struct perf_event_mmap_page *rings[RINGS];
static int samples_fd, journal_fd;
static struct pm_progress progress;
static int stored_fd;

static inline void set_up(void) {
    stored_fd = eventfd(0, 0);
    drain = pm_drain_new(stored_fd, eventfd(0, 0), eventfd(0, 0));
    for (uint32_t i = 0; i < RINGS; i++) {
        int fd = memfd_create("ring", 0);
        size_t size = (size_t)getpagesize() + RING_SIZE;
        assert(!ftruncate(fd, (off_t)size) &&
               !pm_drain_add_ring(drain, fd, RING_SIZE, i, i != MAP_RING));
        rings[i] = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    }
    assert(!pm_drain_add_event(drain, 7, 0, 0, PM_CALL_CHAIN, 0));
    samples_fd = memfd_create("samples", 0);
    journal_fd = memfd_create("journal", 0);
    pm_drain_flush(drain, &(struct pm_files){samples_fd, journal_fd, -1, -1}, &progress);
}

static inline void flush(void) {
    pm_drain_flush(drain, NULL, &progress);
}

// Writes a record, or returns false if the ring is full. `words[0]` is left for the header.
static inline bool publish(int ring, uint32_t type, uint16_t misc, uint64_t *words, size_t count) {
    struct perf_event_header header = {type, misc, (uint16_t)(8 * count)};
    memcpy(words, &header, sizeof header);
    uint64_t head = rings[ring]->data_head;
    if (head + header.size - __atomic_load_n(&rings[ring]->data_tail, __ATOMIC_ACQUIRE) > RING_SIZE)
        return false;
    uint64_t *data = (uint64_t *)((char *)rings[ring] + getpagesize());
    for (size_t i = 0; i < count; i++)
        data[(head / 8 + i) % (RING_SIZE / 8)] = words[i];
    __atomic_store_n(&rings[ring]->data_head, head + header.size, __ATOMIC_RELEASE);
    return true;
}

// Everything in the sample follows from its time, so that a reader can check it.
static inline bool publish_sample(int ring, uint64_t id, uint64_t time) {
    uint64_t depth = time % 40;
    uint64_t pid = 1 + time % 3;
    uint64_t words[64] = {0,
                          id,
                          0x400000 + time % 99,
                          pid | (pid + 10) << 32,
                          time,
                          time * 31 % 1000,
                          depth + 2,
                          PERF_CONTEXT_USER,
                          0x400000 + time % 99};
    for (uint64_t i = 0; i < depth; i++)
        words[9 + i] = 0x500000 + i * depth;
    return publish(ring, PERF_RECORD_SAMPLE, PERF_RECORD_MISC_USER, words, 9 + depth);
}

static inline void check_sample(const struct pm_sample *s) {
    uint64_t time = s->time_ns;
    assert(s->ip == 0x400000 + time % 99 && s->pid == 1 + time % 3 && s->tid == s->pid + 10 &&
           !s->in_kernel);
    assert(s->period == time * 31 % 1000 && s->depth == time % 40);
    for (uint64_t i = 0; i < s->depth; i++)
        assert(s->callers[i] == 0x500000 + i * s->depth);
}

static inline bool publish_mmap(uint64_t time, const char *path) {
    uint64_t words[64] = {0,
                          5ull | 6ull << 32,
                          0x1000 * time,
                          0x2000,
                          0x3000,
                          8ull | 1ull << 32,
                          42,
                          9,
                          (PROT_READ | PROT_EXEC) | (uint64_t)MAP_SHARED << 32};
    size_t count = 9 + strlen(path) / 8 + 1;
    memcpy(&words[9], path, strlen(path));
    words[count + 1] = time;
    return publish(MAP_RING, PERF_RECORD_MMAP2, 0, words, count + 3);
}

// Reads the block at `*offset` into `plain`, and moves on.
static inline bool next_block(int fd, off_t *offset, struct buffer *plain) {
    uint8_t header[PM_BLOCK_HEADER_SIZE];
    struct pm_block block;
    if (pread(fd, header, sizeof header, *offset) != sizeof header)
        return false;
    assert(pm_block_parse(header, &block));
    uint8_t *stored = malloc(block.stored_size);
    assert(pread(fd, stored, block.stored_size, *offset + PM_BLOCK_HEADER_SIZE) ==
           block.stored_size);
    buffer_clear(plain);
    assert(buffer_reserve(plain, block.plain_size));
    assert(pm_decompress(stored, block.stored_size, plain->bytes, block.plain_size) ==
           block.plain_size);
    plain->size = block.plain_size;
    *offset += PM_BLOCK_HEADER_SIZE + block.stored_size;
    free(stored);
    return true;
}

// Checks that the stored samples are those of times 1 to `count`, in order.
static inline void expect_samples(uint64_t count) {
    struct buffer plain = {0};
    uint64_t time = 0;
    for (off_t offset = 0; next_block(samples_fd, &offset, &plain);) {
        struct pm_samples *samples = pm_samples_open(plain.bytes, plain.size);
        for (struct pm_sample sample; pm_samples_next(samples, &sample); check_sample(&sample))
            assert(sample.time_ns == ++time);
        pm_samples_free(samples);
    }
    assert(time == count && progress.samples == count && !progress.malformed);
    buffer_deinit(&plain);
}

// Calls `visit` for each entry of the journal that is of this kind, and counts them.
static inline uint64_t each_entry(uint16_t kind,
                                  void (*visit)(const struct pm_entry *, const char *, size_t)) {
    struct buffer plain = {0};
    uint64_t count = 0;
    for (off_t offset = 0; next_block(journal_fd, &offset, &plain);) {
        const uint32_t *table = (const uint32_t *)plain.bytes;
        const uint32_t *ends = table + 1;
        const char *texts = (const char *)(ends + table[0]);
        for (const char *at = texts + ends[table[0] - 1]; at < (char *)plain.bytes + plain.size;
             at += sizeof(struct pm_entry)) {
            struct pm_entry entry;
            memcpy(&entry, at, sizeof entry);
            uint32_t start = entry.text ? ends[entry.text - 1] : 0;
            if (kind != ANY_KIND && entry.kind != kind)
                continue;
            if (visit)
                visit(&entry, texts + start, ends[entry.text] - start);
            count++;
        }
    }
    buffer_deinit(&plain);
    return count;
}

static inline void *run_drain(void *unused) {
    pm_drain_run(drain);
    return unused;
}

static inline void *run_writer(void *unused) {
    pm_drain_write_blocks(drain);
    return unused;
}

static inline pthread_t start(void *(*run)(void *)) {
    pthread_t thread;
    assert(!pthread_create(&thread, NULL, run, NULL));
    return thread;
}
