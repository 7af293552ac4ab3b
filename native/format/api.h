// What Python calls in format/: reading and writing the blocks of a recording.
// docs/format.md gives the layouts.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "records.h"

// ---- Blocks (block.c) ----

struct pm_block {
    uint32_t count, plain_size, stored_size;
    uint64_t first_ns, last_ns;
};

enum { PM_BLOCK_HEADER_SIZE = 36 };

bool pm_block_parse(const uint8_t *header, struct pm_block *block);
// Compress and decompress with zstd. Both return the size written.
int64_t pm_compress(const uint8_t *from, size_t size, uint8_t *to, size_t room);
int64_t pm_decompress(const uint8_t *from, size_t size, uint8_t *to, size_t room);

// ---- Reading samples (sample_reader.c) ----

struct pm_sample {
    uint64_t time_ns, period, ip;
    const uint64_t *callers;  // innermost first; with the markers that records.h lists
    uint32_t depth, pid, tid, cpu;
    uint16_t event;
    bool in_kernel, is_data;
    // The rest is of data samples alone, and is 0 where it is not known.
    bool is_major;
    uint8_t page_bits;
    uint64_t address, physical, latency, data_source;
    // These are not stored.
    uint64_t stack_pointer;
    bool is_map_stack;  // it is no sample, but the stack of a change to a map, or of a crash
    bool is_rehearsal;  // nor is it to be stored, but only to have its names read
};

struct pm_samples;

// Reads a block's plain bytes. NULL if they are malformed.
struct pm_samples *pm_samples_open(const uint8_t *plain, size_t size);
void pm_samples_free(struct pm_samples *samples);
// Reads the next sample, or returns false at the end. `sample->callers` lasts as long as `samples`.
bool pm_samples_next(struct pm_samples *samples, struct pm_sample *sample);
// From now on it passes over wakers, and what is outside a window. With `cuts`, a wait that crosses
// an edge is cut there, and otherwise it goes by its end. The periods of samples are multiplied.
void pm_samples_keep_to(struct pm_samples *samples, uint64_t since_ns, uint64_t until_ns,
                        double scale, bool cuts);
// As pm_samples_next, for wakers; for waits that lasted so long, or are pieces; and for each
// thread's first record that is not a sleep with neither end.
bool pm_samples_next_waker(struct pm_samples *samples, struct pm_sample *sample);
bool pm_samples_next_long(struct pm_samples *samples, uint64_t least_ns, struct pm_sample *sample);
bool pm_samples_next_active(struct pm_samples *samples, struct pm_sample *sample);
// As pm_samples_next, but passes over those of other processes, and from outside an interval.
bool pm_samples_next_of(struct pm_samples *samples, uint32_t pid, uint64_t since_ns,
                        uint64_t until_ns, struct pm_sample *sample);

// A data sample less its stack, in a form that Python can unpack by the thousand.
struct pm_data_sample {
    uint64_t time_ns, address, physical, ip, period;
    uint32_t pid, tid;
    uint16_t event;
    uint8_t page_bits;
    bool in_kernel;
    uint32_t latency;
};

// Reads data samples until the block ends or `to` is full.
size_t pm_samples_read_data(struct pm_samples *samples, struct pm_data_sample *to, size_t room);

// ---- Storing samples that come from no ring (sample_store.c) ----

struct pm_sample_store;

// Starts writing samples to an empty file.
struct pm_sample_store *pm_sample_store_new(int fd);
void pm_sample_store_free(struct pm_sample_store *store);
// `callers` are as in pm_sample, but need not be aligned.
// `access` has the fields of a data sample, or is NULL.
int pm_sample_store_add(struct pm_sample_store *store, uint64_t time_ns, uint32_t pid, uint32_t tid,
                        uint32_t cpu, uint16_t event, uint64_t period, bool in_kernel, uint64_t ip,
                        const char *callers, uint32_t depth, const struct pm_sample *access);
// Adds those of a block's samples whose pid is among these, which are sorted.
int pm_sample_store_copy(struct pm_sample_store *store, struct pm_samples *samples,
                         const uint32_t *pids, size_t count);
int pm_sample_store_flush(struct pm_sample_store *store);
