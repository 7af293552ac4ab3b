#include "sink.h"

#include <errno.h>
#include <sys/mman.h>

#include "clock.h"
#include "records.h"

#define FULL_JOURNAL (256 << 10)
#define ECHO_NS 5000000

struct source {
    uint64_t id, period;
    double scale;
    uint16_t event, fields;
    uint8_t round;
};

int sink_add_source(struct sink *sink, uint64_t id, uint16_t event, uint64_t period, uint16_t fields, uint8_t round) {
    if (round && round != PM_NO_ROUND && !sink->rounds && !(sink->rounds = calloc(TID_LIMIT, 1))) return -ENOMEM;
    if (!buffer_reserve(&sink->sources, sizeof(struct source))) return -ENOMEM;
    struct source *sources = (struct source *)sink->sources.bytes;
    size_t at = sink->sources.size / sizeof *sources;
    for (; at && sources[at - 1].id > id; at--) sources[at] = sources[at - 1];
    sources[at] = (struct source){id, period, 1, event, fields, round};
    sink->sources.size += sizeof *sources;
    return 0;
}

void sink_forget_sources(struct sink *sink) {
    buffer_deinit(&sink->sources);
    free(sink->rounds);
    sink->sources = (struct buffer){0};
    sink->rounds = NULL;
    sink->latest_source = 0;
}

static int compare_id(const void *id, const void *source) {
    uint64_t a = *(const uint64_t *)id, b = ((const struct source *)source)->id;
    return (a > b) - (a < b);
}

static struct source *find_source(struct sink *sink, uint64_t id) {
    struct source *sources = (struct source *)sink->sources.bytes;
    if (!sources) return NULL;
    if (sources[sink->latest_source].id == id) return &sources[sink->latest_source];
    size_t count = sink->sources.size / sizeof *sources;
    struct source *found = bsearch(&id, sources, count, sizeof *sources, compare_id);
    if (found) sink->latest_source = (size_t)(found - sources);
    return found;
}

void sink_scale_source(struct sink *sink, uint64_t id, double scale) {
    struct source *source = find_source(sink, id);
    if (source) source->scale = scale;
}

// A thread born while we attach may both inherit events and be given its own.
static bool is_duplicate(struct sink *sink, uint32_t tid, uint8_t round) {
    if (!sink->rounds || tid >= TID_LIMIT || round == PM_NO_ROUND) return false;
    if (round > sink->rounds[tid]) sink->rounds[tid] = round;
    return round < sink->rounds[tid];
}

static void forget_round(struct sink *sink, uint32_t tid) {
    // Only reading leaves the table's untouched pages unallocated.
    if (sink->rounds && tid < TID_LIMIT && sink->rounds[tid]) sink->rounds[tid] = 0;
}

int sink_watch_births(struct sink *sink, bool on) {
    free(sink->births);
    sink->births = on ? calloc(TID_LIMIT, 1) : NULL;
    return on && !sink->births ? -ENOMEM : 0;
}

static void note_birth(struct sink *sink, uint64_t tid, uint8_t what) {
    if (sink->births && tid < TID_LIMIT) sink->births[tid] |= what;
}

uint8_t sink_take_births(struct sink *sink, uint32_t tid) {
    uint8_t what = sink->births && tid < TID_LIMIT ? sink->births[tid] : 0;
    if (what) sink->births[tid] = 0;
    return what;
}

// The idle task and tasks outside our pid namespace have pid 0; one already reaped has -1.
static bool has_pid(uint32_t pid) { return pid && pid != UINT32_MAX; }

// Nobody acts on a change to memory that is not code, so the tracker may take those by the batch.
static bool is_routine(const struct entry *entry) {
    if (entry->kind == PM_MMAP) return !(entry->flags & PROT_EXEC);
    return entry->kind == PM_UNMAPPED || entry->kind == PM_MOVED || entry->kind == PM_IMPLICIT_UNMAP ||
           entry->kind == PM_MAP_FIXED_BEGIN || entry->kind == PM_SYSCALL_BEGIN;
}

static void add_entry(struct sink *sink, struct entry entry, const void *text, size_t size) {
    sink->has_routine_news |= is_routine(&entry);
    sink->has_news |= entry.kind != PM_SEEN && !is_routine(&entry);
    sink->progress.news += entry.kind != PM_SEEN;
    journal_add(&sink->journal, entry, text, size);
    if (journal_size(&sink->journal) >= FULL_JOURNAL) sink_store_journal(sink);
}

// This is how the tracker hears of a process that runs without ever mapping anything.
static void add_seen(struct sink *sink, const struct pm_sample *sample) {
    struct entry seen = {.kind = PM_SEEN, .pid = sample->pid, .tid = sample->tid, .time_ns = sample->time_ns};
    seen.values[1] = sample->stack_pointer;
    uint32_t *known = &sink->seen_pids[sample->pid % SEEN_PIDS];
    sink->has_news |= *known != sample->pid;
    *known = sample->pid;
    add_entry(sink, seen, NULL, 0);
}

static void write_sample(struct sink *sink, const struct pm_sample *sample, bool was_held) {
    sink->progress.waiting_data_samples += sample->is_data;
    if (sample_writer_add(&sink->samples, sample) && !was_held) add_seen(sink, sample);
    if (sample_writer_is_full(&sink->samples)) sink_store_samples(sink);
}

static void write_unsampled(struct sink *sink) {
    struct buffer *records = &sink->unsampled.records;
    for (size_t i = 0; i < records->size / sizeof(struct pm_sample); i++) {
        sink->unsampled_records++;
        write_sample(sink, (const struct pm_sample *)records->bytes + i, true);
    }
    buffer_clear(records);
}

void sink_settle_unsampled(struct sink *sink, uint64_t time_ns, bool is_last) {
    unsampled_settle(&sink->unsampled, time_ns, is_last);
    write_unsampled(sink);
}

static void take_switch(struct sink *sink, const struct ring *ring) {
    const struct source *source = find_source(sink, trailer_event_id(ring->record));
    struct on_cpu thread = {ring->cpu, trailer_pid(ring->record), trailer_tid(ring->record), ring->time_ns};
    if (!source || !(source->fields & PM_SWITCHES) || !has_pid(thread.pid)) return;
    if (ring->record->misc & PERF_RECORD_MISC_SWITCH_OUT) unsampled_see_switch_out(&sink->unsampled, thread);
    else unsampled_see_running(&sink->unsampled, thread);
}

// An exec that enables the events follows no switch, and none follows an exit.
static void take_milestone(struct sink *sink, const struct ring *ring, const struct entry *entry) {
    struct on_cpu thread = {ring->cpu, entry->pid, entry->tid, entry->time_ns};
    if (entry->kind == PM_EXEC) unsampled_see_running(&sink->unsampled, thread);
    if (entry->kind == PM_EXIT) unsampled_see_exit(&sink->unsampled, thread);
    write_unsampled(sink);
}

void sink_take_unwound(struct sink *sink, uint64_t overdue_ns) {
    for (const struct pm_sample *sample; (sample = unwinder_next(&sink->unwinder, overdue_ns));)
        write_sample(sink, sample, true);
}

// The journal is in time order, and cannot wait for the sample.
static void note_held(struct sink *sink, const struct pm_sample *sample) {
    uint32_t count = sink->held_threads.count, thread[] = {sample->pid, sample->tid, sample->is_data};
    if (intern_fixed(&sink->held_threads, thread, sizeof thread) == count) add_seen(sink, sample);
    sink_take_unwound(sink, 0);
}

static void take_sample(struct sink *sink, const struct ring *ring) {
    const struct source *source = find_source(sink, sample_event_id(ring->record));
    struct pm_sample sample;
    struct user_state state;
    if (!source || !parse_sample(ring->record, source->period, source->fields, &sample, &state)) {
        sink->progress.malformed++;
        return;
    }
    if (!has_pid(sample.pid) || !is_of_the_host(ring->record)) {
        sink->progress.skipped++;
        return;
    }
    if (is_duplicate(sink, sample.tid, source->round)) return;
    // AMD's IBS samples every kind of instruction, and gives an address for those that have one.
    if ((source->fields & PM_COST) && !sample.address) {
        sink->progress.skipped++;
        return;
    }
    sample.cpu = ring->cpu;
    sample.event = source->event;
    if (source->scale != 1) sample.period = (uint64_t)((double)sample.period * source->scale);
    if (source->fields & PM_SWITCHES) unsampled_see_sample(&sink->unsampled, &sample);
    if (notices_take_sample(&sink->notices, &sample)) sink->stirred_ns = sample.time_ns;
    if (sample.is_data && (source->fields & PM_PHYSICAL)) hot_pages_add(&sink->hot_pages, &sample);
    if (!sink->unwinder.is_on || unwinder_take(&sink->unwinder, &sample, &state)) write_sample(sink, &sample, false);
    else note_held(sink, &sample);
}

// Such a thread also reports everything twice: at once, to the same ring, through another event.
static bool is_echo(struct ring *ring, const struct entry *entry) {
    const struct entry *latest = &ring->latest;
    uint64_t id = trailer_event_id(ring->record);
    if (id != ring->latest_id && entry->kind == latest->kind && entry->flags == latest->flags &&
        entry->tid == latest->tid && entry->time_ns - latest->time_ns < ECHO_NS &&
        !memcmp(entry->values, latest->values, sizeof entry->values))
        return true;
    ring->latest = *entry;
    ring->latest_id = id;
    return false;
}

static void take_map_event(struct sink *sink, struct ring *ring) {
    struct map_event event;
    if (!parse_map_event(ring->record, ring->time_ns, &event)) {
        sink->progress.malformed++;
        return;
    }
    struct entry entry = event.entry;
    sink->stirred_ns = entry.time_ns;
    sink->progress.cgroup_migrations += event.is_cgroup_migration != 0;
    sink->stored |= event.is_cgroup_migration != 0;  // which wakes the tracker
    if (!entry.kind || !has_pid(entry.pid)) return;
    if (ring->record->type != PERF_RECORD_SAMPLE && is_echo(ring, &entry)) return;
    bool is_code = entry.kind == PM_MMAP && (entry.flags & PROT_EXEC) && entry.values[3];
    if (is_code || entry.kind == PM_FORK) sink->launch_ns = entry.time_ns;
    if (entry.kind == PM_FORK || entry.kind == PM_EXEC || entry.kind == PM_EXIT) forget_round(sink, entry.tid);
    if (entry.kind == PM_FORK) {
        note_birth(sink, entry.tid, PM_WAS_BORN);
        note_birth(sink, entry.values[1], PM_GAVE_BIRTH);
    }
    notices_take_event(&sink->notices, entry, event.text, event.text_size);
    if (sink->unwinder.is_on) code_maps_take_event(&sink->unwinder.maps, &entry, event.text, event.text_size);
    sink->journal_events++;
    add_entry(sink, entry, event.text, event.text_size);
    if (sink->unsampled.is_on) take_milestone(sink, ring, &entry);
}

void sink_take(struct sink *sink, struct ring *ring) {
    struct pm_progress *progress = &sink->progress;
    uint32_t type = ring->record->type;
    if (type == PERF_RECORD_LOST) unsampled_forget_cpu(&sink->unsampled, ring->cpu);
    if (type == PERF_RECORD_LOST || type == PERF_RECORD_LOST_SAMPLES)
        *(ring->holds_samples ? &progress->lost_samples : &progress->lost_map_events) += lost_count(ring->record);
    else if (type == PERF_RECORD_THROTTLE) progress->throttles++;
    else if (!ring->holds_samples) take_map_event(sink, ring);
    else if (type == PERF_RECORD_SAMPLE) take_sample(sink, ring);
    else if (type == PERF_RECORD_SWITCH) take_switch(sink, ring);
}

void sink_take_procfs_record(struct sink *sink, uint64_t time_ns, const uint8_t *text, size_t size) {
    add_entry(sink, (struct entry){.kind = PM_PROCFS, .time_ns = time_ns}, text, size);
}

void sink_take_overflow(struct sink *sink, uint64_t since_ns, uint64_t until_ns) {
    struct entry overflow = {.kind = PM_OVERFLOW, .time_ns = since_ns, .values = {until_ns}};
    sink->has_news = true;
    sink->progress.news++;
    journal_add(&sink->journal, overflow, NULL, 0);
}

// NTP's gradual corrections move CLOCK_MONOTONIC too, so the offset changes only in steps.
void sink_check_clock(struct sink *sink, uint64_t time_ns) {
    uint64_t before_ns = now_ns(), offset_ns = clock_ns(CLOCK_REALTIME) - before_ns;
    if (offset_ns - sink->wall_offset_ns + MS < 2 * MS) return;
    uint64_t slept_ns = clock_ns(CLOCK_BOOTTIME) - before_ns;
    if (now_ns() - before_ns > MS / 4) return;  // we were interrupted
    sink->wall_offset_ns = offset_ns;
    add_entry(sink, (struct entry){.kind = PM_CLOCK, .time_ns = time_ns, .values = {offset_ns, slept_ns}}, NULL, 0);
}

static bool append(struct sink *sink, struct block_file *file, const struct pm_block *block) {
    if (sink->is_halted || file->fd < 0) return false;
    int error = block_file_append(file, block, &sink->plain);
    if (error) sink->progress.error = -error;
    sink->stored = true;
    return !error;
}

void sink_store_journal(struct sink *sink) {
    struct pm_block block = sink->journal.block;
    if (!block.count) return;
    uint64_t events = sink->journal_events;
    sink->journal_events = 0;
    sink->has_news = sink->has_routine_news = false;
    journal_finish(&sink->journal, &sink->plain);
    bool is_written = append(sink, &sink->journal_file, &block);
    *(is_written && sink->sample_file.fd >= 0 ? &sink->progress.map_events : &sink->progress.unstored) += events;
    if (is_written) return;
    sink_take_overflow(sink, block.first_ns, now_ns());  // the next block tells of the gap
    sink->wall_offset_ns = 0;
}

void sink_store_samples(struct sink *sink) {
    sink_store_journal(sink);
    struct pm_block block = sink->samples.block;
    if (!block.count) return;
    intern_clear(&sink->held_threads);
    sample_writer_finish(&sink->samples, &sink->plain);
    uint64_t count = block.count - sink->unsampled_records;
    if (append(sink, &sink->sample_file, &block)) {
        sink->progress.samples += count;
        sink->progress.data_samples += sink->progress.waiting_data_samples;
    } else {
        sink->progress.unstored += count;
        sink->progress.unstored_samples += count;
    }
    sink->unsampled_records = 0;
    sink->progress.waiting_data_samples = 0;
}

void sink_deinit(struct sink *sink) {
    buffer_deinit(&sink->sources);
    free(sink->rounds);
    free(sink->births);
    unwinder_deinit(&sink->unwinder);
    unsampled_deinit(&sink->unsampled);
    intern_deinit(&sink->held_threads);
    sample_writer_deinit(&sink->samples);
    journal_deinit(&sink->journal);
    notices_deinit(&sink->notices);
    hot_pages_deinit(&sink->hot_pages);
    block_file_deinit(&sink->sample_file);
    block_file_deinit(&sink->journal_file);
    buffer_deinit(&sink->plain);
}
