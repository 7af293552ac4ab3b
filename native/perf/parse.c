#include "perf/parse.h"

#include <sys/mman.h>

#include "unwind/host.h"

_Static_assert((uint64_t)PM_CONTEXT_USER == PERF_CONTEXT_USER &&
                   (uint64_t)PM_CONTEXT_KERNEL == PERF_CONTEXT_KERNEL,
               "call chains are stored with the kernel's markers");

#define TRAILER 24  // pid and tid, time, id

struct sample_start {
    struct perf_event_header header;
    uint64_t id, ip;
    uint32_t pid, tid;
    uint64_t time_ns;
};

struct words {
    const uint64_t *at, *end;
    bool is_short;
};

static uint64_t next_word(struct words *words) {
    words->is_short |= words->at == words->end;
    return words->is_short ? 0 : *words->at++;
}

static void take_callers(struct words *words, struct pm_sample *sample) {
    uint64_t depth = next_word(words);
    words->is_short |= depth > (uint64_t)(words->end - words->at);
    if (words->is_short)
        return;
    const uint64_t *at = words->at;
    words->at += depth;
    // A precise event's interrupt may come after its user code has entered the kernel.
    if (!sample->in_kernel && depth && *at == (uint64_t)PERF_CONTEXT_KERNEL)
        while (at < words->at && *at != (uint64_t)PERF_CONTEXT_USER)
            at++;
    // The chain opens with a marker and the interrupted address, which is the ip but for skid.
    uint64_t own_marker =
        sample->in_kernel ? (uint64_t)PERF_CONTEXT_KERNEL : (uint64_t)PERF_CONTEXT_USER;
    if (at < words->at && *at == own_marker)
        at += words->at - at > 1 ? 2 : 1;
    sample->callers = at;
    sample->depth = (uint32_t)(words->at - at);
}

static void take_stack(struct words *words, struct pm_sample *sample, struct user_state *state) {
    uint64_t abi = next_word(words);
    *state =
        (struct user_state){.is_present = abi, .is_chain_only = abi == PERF_SAMPLE_REGS_ABI_32};
    for (unsigned i = 0; abi && i < __builtin_popcountll(SAMPLED_REGISTERS); i++)
        state->registers[sampled_register(i)] = next_word(words);
    if (sample->is_data)
        sample->stack_pointer = state->registers[host_machine().sp];
    uint64_t room = next_word(words);
    words->is_short |= room % 8 || room / 8 > (uint64_t)(words->end - words->at);
    if (words->is_short)
        return;
    state->stack = (const uint8_t *)words->at;
    words->at += room / 8;
    // The copy stops at the first page that is not there.
    state->stack_size = room ? next_word(words) : 0;
    state->is_cut = state->stack_size == room;
    words->is_short |= state->stack_size > room;
}

// Older kernels still give the user registers of a task that has let go of its address space. Its
// call chain then ends in the kernel, and there is no stack to copy.
static bool has_left_its_space(const struct pm_sample *sample, const struct user_state *state) {
    if (!sample->in_kernel || state->stack_size)
        return false;
    for (uint32_t i = 0; i < sample->depth; i++)
        if (sample->callers[i] == (uint64_t)PERF_CONTEXT_USER)
            return false;
    return sample->depth > 0;
}

static void take_chain_alone(const struct pm_sample *sample, struct user_state *state) {
    *state = (struct user_state){.is_present = !sample->in_kernel, .is_chain_only = true};
    state->registers[PC] = sample->ip;
    for (uint32_t i = 0; !state->is_present && i + 1 < sample->depth; i++) {
        state->is_present = sample->callers[i] == (uint64_t)PERF_CONTEXT_USER;
        state->registers[PC] = sample->callers[i + 1];
    }
}

bool parse_sample(const struct perf_event_header *record, uint64_t period, uint32_t fields,
                  struct pm_sample *sample, struct user_state *state) {
    const struct sample_start *start = (const void *)record;
    struct words words = {.at = (const uint64_t *)(start + 1),
                          .end = (const uint64_t *)record + record->size / 8};
    *sample = (struct pm_sample){
        .time_ns = start->time_ns,
        .ip = start->ip,
        .pid = start->pid,
        .tid = start->tid,
        .in_kernel = (record->misc & PERF_RECORD_MISC_CPUMODE_MASK) != PERF_RECORD_MISC_USER,
        .is_data = fields & PM_DATA,
        .is_major = fields & PM_MAJOR,
    };
    if (sample->is_data)
        sample->address = next_word(&words);
    sample->period = period ? period : next_word(&words);
    if (fields & PM_CALL_CHAIN)
        take_callers(&words, sample);
    state->is_present = false;
    // Registers follow their ABI, unless that is 0: a kernel thread has none.
    if (fields & PM_STACK)
        take_stack(&words, sample, state);
    else if (sample->is_data && next_word(&words))
        sample->stack_pointer = next_word(&words);
    if (state->is_present && has_left_its_space(sample, state))
        state->is_present = false;
    if (fields & PM_FALLBACK)
        take_chain_alone(sample, state);
    if (fields & PM_COST) {
        sample->latency = next_word(&words);
        sample->data_source = next_word(&words);
    }
    if (fields & PM_PHYSICAL)
        sample->physical = next_word(&words);
    uint64_t page_size = fields & PM_PAGE_SIZE ? next_word(&words) : 0;
    if (page_size)
        sample->page_bits = (uint8_t)__builtin_ctzll(page_size);
    return !words.is_short;
}

bool parse_stack(const struct perf_event_header *record, uint32_t fields,
                 struct pm_occasion *occasion, struct span *rest, struct pm_sample *sample,
                 struct user_state *state) {
    const struct sample_start *start = (const void *)record;
    struct words words = {.at = (const uint64_t *)(start + 1),
                          .end = (const uint64_t *)record + record->size / 8};
    *sample = (struct pm_sample){
        .time_ns = start->time_ns, .pid = start->pid, .tid = start->tid, .is_map_stack = true};
    // The record's own ip is the hook's. The chain has a marker, and then the user's.
    const uint64_t *chain = words.at + 1;
    take_callers(&words, sample);
    if (words.is_short)
        return false;
    sample->ip = words.at - chain >= 2 ? chain[1] : 0;

    // Raw data follows its size, and is padded to a word.
    if (words.at == words.end)
        return false;
    uint32_t raw_size = *(const uint32_t *)words.at;
    size_t raw_words = (sizeof raw_size + (size_t)raw_size + 7) / 8;
    if (raw_size < sizeof *occasion || (size_t)(words.end - words.at) < raw_words)
        return false;
    const uint8_t *raw = (const uint8_t *)words.at + sizeof raw_size;
    memcpy(occasion, raw, sizeof *occasion);
    *rest = (struct span){raw + sizeof *occasion, raw + raw_size};
    words.at += raw_words;

    *state = (struct user_state){0};
    if (fields & PM_STACK) {
        take_stack(&words, sample, state);
        sample->ip = state->registers[PC];
    }
    return !words.is_short;
}

struct message parse_message(const struct perf_event_header *record) {
    const struct sample_start *start = (const void *)record;
    return (struct message){start + 1, record->size - sizeof *start, start->tid};
}

// Takes the string that lies between a record's fixed part and its trailer.
static bool take_text(const struct perf_event_header *record, size_t fixed,
                      struct map_event *event) {
    if (record->size < fixed + TRAILER)
        return false;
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
    if (!take_text(record, sizeof *r, event))
        return false;
    uint32_t device = r->major << 20 | r->minor;
    event->entry = (struct pm_entry){
        .kind = PM_MMAP,
        .flags =
            (uint16_t)((r->prot & PM_MMAP_PROT) | (r->flags & MAP_SHARED ? PM_MMAP_SHARED : 0) |
                       (r->flags & MAP_HUGETLB ? PM_MMAP_HUGETLB : 0)),
        .pid = r->pid,
        .tid = r->tid,
        .values =
            {
                [PM_START] = r->start,
                [PM_END] = r->start + r->length,
                [PM_MMAP_OFFSET] = r->offset,
                [PM_MMAP_INODE] = r->inode,
                [PM_MMAP_IDENTITY] = r->generation << 32 | device,
            },
    };
    return true;
}

static bool parse_comm(const struct perf_event_header *record, struct map_event *event) {
    const struct {
        struct perf_event_header header;
        uint32_t pid, tid;
    } *r = (const void *)record;
    if (!take_text(record, sizeof *r, event))
        return false;
    uint16_t kind = record->misc & PERF_RECORD_MISC_COMM_EXEC ? PM_EXEC : PM_COMM;
    event->entry = (struct pm_entry){.kind = kind, .pid = r->pid, .tid = r->tid};
    return true;
}

static bool parse_task(const struct perf_event_header *record, uint16_t kind,
                       struct map_event *event) {
    const struct {
        struct perf_event_header header;
        uint32_t pid, ppid, tid, ptid;
    } *r = (const void *)record;
    if (record->size < sizeof *r + TRAILER)
        return false;
    event->entry = (struct pm_entry){
        .kind = kind,
        .pid = r->pid,
        .tid = r->tid,
        .values = {[PM_PARENT_PID] = r->ppid, [PM_PARENT_TID] = r->ptid},
    };
    return true;
}

static bool is_probe_kind(uint16_t kind) {
    return kind < 32 && (PM_PROBE_KINDS >> kind & 1);
}

// The only samples in a ring of map events are the probe's: a report, or the single word of a
// wakeup or cgroup-migration event.
static bool parse_report(const struct perf_event_header *record, struct map_event *event) {
    const struct {
        struct sample_start start;
        uint32_t raw_size;
        union {
            uint32_t word;
            struct pm_report report;
        };
    } *r = (const void *)record;
    if (record->size == sizeof r->start + sizeof r->raw_size + sizeof r->word) {
        event->is_cgroup_migration = r->word == PM_CGROUP_MIGRATION;
        return true;
    }
    if (record->size < sizeof *r || !is_probe_kind(r->report.kind))
        return false;
    event->entry = (struct pm_entry){
        .kind = r->report.kind,
        .flags = r->report.flags,
        .pid = r->start.pid,
        .tid = r->start.tid,
    };
    memcpy(event->entry.values, r->report.values, sizeof r->report.values);
    if (r->report.kind != PM_OVERLAID && r->report.kind != PM_COMMAND)
        return true;
    event->text = (const char *)(&r->report + 1);
    event->text_size = event->entry.values[PM_TEXT_SIZE];
    return event->text_size <= record->size - (size_t)(event->text - (const char *)record);
}

bool parse_map_event(const struct perf_event_header *record, uint64_t time_ns,
                     struct map_event *event) {
    *event = (struct map_event){0};
    bool sound = true;
    switch (record->type) {
    case PERF_RECORD_MMAP2:
        sound = parse_mmap2(record, event);
        break;
    case PERF_RECORD_COMM:
        sound = parse_comm(record, event);
        break;
    case PERF_RECORD_FORK:
        sound = parse_task(record, PM_FORK, event);
        break;
    case PERF_RECORD_EXIT:
        sound = parse_task(record, PM_EXIT, event);
        break;
    case PERF_RECORD_SAMPLE:
        sound = parse_report(record, event);
        break;
    }
    event->entry.time_ns = time_ns;
    return sound;
}

uint64_t lost_count(const struct perf_event_header *record) {
    return ((const uint64_t *)record)[record->type == PERF_RECORD_LOST ? 2 : 1];
}
