// The layout of a block of samples, and its writer.
//
// Three tables (contexts, ips, callers), then the columns: a varint for each sample or, in the last
// five, for each data sample. Times, periods, addresses and PFNs are stored as their differences
// from what the context's earlier samples predict.
#pragma once

#include "base/intern.h"
#include "format/block.h"

enum { CONTEXTS, IPS, CALLERS, TABLE_COUNT };
enum {
    CONTEXT_COLUMN,
    IP_COLUMN,
    CALLERS_COLUMN,
    TIME_COLUMN,
    PERIOD_COLUMN,
    ADDRESS_COLUMN,
    PFN_COLUMN,
    PAGE_BITS_COLUMN,
    LATENCY_COLUMN,
    SOURCE_COLUMN,
    COLUMN_COUNT
};
enum { PFN_SHIFT = 12 };  // a physical address has the same low bits as the virtual one

struct context {
    uint32_t pid, tid, cpu;
    uint16_t event;
    uint8_t is_data, is_major;
};

// An ip's table entry is these nine bytes: addresses alone cannot tell a 32-bit kernel from its
// users.
struct __attribute__((packed)) place {
    uint64_t ip;
    uint8_t in_kernel;
};

struct prediction {
    uint64_t time_ns, step_ns, period, address, pfn;
};

// Whether it is a wait that lasted for its period, up to its time.
static inline bool is_interval(const struct pm_sample *sample) {
    return (sample->event & (PM_WAIT | PM_WAIT_ESTIMATED)) == PM_WAIT &&
           (sample->event & PM_WAIT_STATE) != PM_WAKER;
}

static inline int columns_of(const struct context *context) {
    return context->is_data ? COLUMN_COUNT : ADDRESS_COLUMN;
}

static inline uint64_t zigzag(uint64_t difference) {
    return (difference << 1) ^ -(difference >> 63);
}
static inline uint64_t unzigzag(uint64_t code) {
    return (code >> 1) ^ -(code & 1);
}

// A context's first sample is expected at the time of the block's previous sample.
static inline uint64_t predicted_time(const struct prediction *p, uint64_t previous_ns) {
    return p->time_ns ? p->time_ns + p->step_ns : previous_ns;
}

static inline void predict_after(struct prediction *p, const struct pm_sample *sample) {
    *p = (struct prediction){sample->time_ns, p->time_ns ? sample->time_ns - p->time_ns : 0,
                             sample->period, sample->address, sample->physical >> PFN_SHIFT};
}

// A block of samples in the making. All zeros is an empty one.
struct sample_writer {
    struct pm_block block;
    struct intern tables[TABLE_COUNT], frames;
    struct buffer columns[COLUMN_COUNT];
    struct buffer predictions;  // one for each context
    uint64_t previous_ns;
};

// Adds a sample. Returns whether it is the block's first sample of its context.
bool sample_writer_add(struct sample_writer *writer, const struct pm_sample *sample);
bool sample_writer_is_full(const struct sample_writer *writer);
// Replaces `plain` with the block's bytes and empties the writer.
void sample_writer_finish(struct sample_writer *writer, struct buffer *plain);
void sample_writer_deinit(struct sample_writer *writer);
