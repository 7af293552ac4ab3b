#include "records.h"

#include <sys/mman.h>

#define TRAILER 24  // pid and tid, time, id

struct sample_start {
    struct perf_event_header header;
    uint64_t id, ip;
    uint32_t pid, tid;
    uint64_t time_ns;
};

bool parse_sample(const struct perf_event_header *record, uint64_t period, bool call_chain, struct pm_sample *sample) {
    const struct sample_start *start = (const void *)record;
    const uint64_t *at = (const uint64_t *)(start + 1), *end = (const uint64_t *)record + record->size / 8;
    if (end - at < !period + call_chain) return false;
    *sample = (struct pm_sample){
        .time_ns = start->time_ns,
        .period = period ? period : *at++,
        .ip = start->ip,
        .pid = start->pid,
        .tid = start->tid,
        .in_kernel = (record->misc & PERF_RECORD_MISC_CPUMODE_MASK) != PERF_RECORD_MISC_USER,
    };
    if (!call_chain) return true;
    uint64_t depth = *at++;
    if (depth > (uint64_t)(end - at)) return false;
    end = at + depth;
    // The chain opens with a marker and the interrupted address, which is the ip but for skid.
    uint64_t own_marker = sample->in_kernel ? (uint64_t)PERF_CONTEXT_KERNEL : (uint64_t)PERF_CONTEXT_USER;
    if (depth && *at == own_marker) at += depth > 1 ? 2 : 1;
    sample->callers = at;
    sample->depth = (uint32_t)(end - at);
    return true;
}

// Takes the string that lies between a record's fixed part and its trailer.
static bool take_text(const struct perf_event_header *record, size_t fixed, struct map_event *event) {
    if (record->size < fixed + TRAILER) return false;
    event->text = (const char *)record + fixed;
    event->text_size = strnlen(event->text, record->size - fixed - TRAILER);
    return true;
}

static bool parse_mmap2(const struct perf_event_header *record, struct map_event *event) {
    const struct {
        struct perf_event_header header;
        uint32_t pid, tid;
        uint64_t start, length, offset;
        uint32_t major, minor;
        uint64_t inode, generation;
        uint32_t prot, flags;
    } *r = (const void *)record;
    if (!take_text(record, sizeof *r, event)) return false;
    uint32_t device = r->major << 20 | r->minor;
    event->entry = (struct entry){
        .kind = PM_MMAP,
        .flags = (uint16_t)((r->prot & 7) | (r->flags & MAP_SHARED ? ENTRY_SHARED : 0)),
        .pid = r->pid,
        .tid = r->tid,
        .values = {r->start, r->start + r->length, r->offset, r->inode, r->generation << 32 | device},
    };
    return true;
}

static bool parse_comm(const struct perf_event_header *record, struct map_event *event) {
    const struct {
        struct perf_event_header header;
        uint32_t pid, tid;
    } *r = (const void *)record;
    if (!take_text(record, sizeof *r, event)) return false;
    uint16_t kind = record->misc & PERF_RECORD_MISC_COMM_EXEC ? PM_EXEC : PM_COMM;
    event->entry = (struct entry){.kind = kind, .pid = r->pid, .tid = r->tid};
    return true;
}

static bool parse_task(const struct perf_event_header *record, uint16_t kind, struct map_event *event) {
    const struct {
        struct perf_event_header header;
        uint32_t pid, ppid, tid, ptid;
    } *r = (const void *)record;
    if (record->size < sizeof *r + TRAILER) return false;
    event->entry = (struct entry){.kind = kind, .pid = r->pid, .tid = r->tid, .values = {r->ppid, r->ptid}};
    return true;
}

// The only samples in a ring of map events are the probe's.
static bool parse_report(const struct perf_event_header *record, struct map_event *event) {
    const struct {
        struct sample_start start;
        uint32_t raw_size;
        uint16_t kind, flags;
        uint64_t values[5];
    } *r = (const void *)record;
    if (record->size < sizeof *r || r->kind < PM_UNMAPPED || r->kind > PM_CALLING) return false;
    event->entry = (struct entry){.kind = r->kind, .flags = r->flags, .pid = r->start.pid, .tid = r->start.tid};
    memcpy(event->entry.values, r->values, sizeof r->values);
    return true;
}

bool parse_map_event(const struct perf_event_header *record, uint64_t time_ns, struct map_event *event) {
    *event = (struct map_event){0};
    bool sound = true;
    switch (record->type) {
    case PERF_RECORD_MMAP2: sound = parse_mmap2(record, event); break;
    case PERF_RECORD_COMM: sound = parse_comm(record, event); break;
    case PERF_RECORD_FORK: sound = parse_task(record, PM_FORK, event); break;
    case PERF_RECORD_EXIT: sound = parse_task(record, PM_EXIT, event); break;
    case PERF_RECORD_SAMPLE: sound = parse_report(record, event); break;
    }
    event->entry.time_ns = time_ns;
    return sound;
}

uint64_t lost_count(const struct perf_event_header *record) {
    return ((const uint64_t *)record)[record->type == PERF_RECORD_LOST ? 2 : 1];
}
