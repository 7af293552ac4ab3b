// Reads the kernel's records, as the attributes in events.c lay them out. Each function is given
// a record that ring_peek has found, and returns false if it is too short for what it claims.
#pragma once

#include <linux/perf_event.h>

#include "base/span.h"
#include "format/api.h"
#include "perf/api.h"
#include "unwind/walk.h"

static inline uint64_t sample_event_id(const struct perf_event_header *record) {
    return ((const uint64_t *)record)[1];
}

// These three read the trailer, which every record but a sample ends with.
static inline uint64_t trailer_event_id(const struct perf_event_header *record) {
    return ((const uint64_t *)record)[record->size / 8 - 1];
}

static inline uint32_t trailer_pid(const struct perf_event_header *record) {
    return ((const uint32_t *)record)[record->size / 4 - 6];
}

static inline uint32_t trailer_tid(const struct perf_event_header *record) {
    return ((const uint32_t *)record)[record->size / 4 - 5];
}

// Some PMUs cannot leave out a guest or the hypervisor, whose addresses mean nothing here.
static inline bool is_of_the_host(const struct perf_event_header *record) {
    unsigned mode = record->misc & PERF_RECORD_MISC_CPUMODE_MASK;
    return mode == PERF_RECORD_MISC_USER || mode == PERF_RECORD_MISC_KERNEL;
}

// Parses a sample, and fills all but `cpu` and `event`. `period` is 0 if the record has its own.
bool parse_sample(const struct perf_event_header *record, uint64_t period, uint32_t fields,
                  struct pm_sample *sample, struct user_state *state);

// Parses a stack from the probe, as a sample in user space. `rest` is what follows the occasion.
bool parse_stack(const struct perf_event_header *record, uint32_t fields,
                 struct pm_occasion *occasion, struct span *rest, struct pm_sample *sample,
                 struct user_state *state);

// What a BPF program has sent about the sample that follows, or the stack that went before.
struct message {
    const void *bytes;  // from perf_event's size of it on
    size_t size;
    uint32_t tid;
};

struct message parse_message(const struct perf_event_header *record);

struct map_event {
    struct pm_entry entry;  // kind 0 if the record is of no interest
    const char *text;       // inside the record
    size_t text_size;
    bool is_cgroup_migration;  // some process has changed its cgroup
};

bool parse_map_event(const struct perf_event_header *record, uint64_t time_ns,
                     struct map_event *event);

// Returns how many records a LOST or LOST_SAMPLES stands for.
uint64_t lost_count(const struct perf_event_header *record);
