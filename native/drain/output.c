#include "drain/output.h"

#include <sys/eventfd.h>
#include <sys/mman.h>

// A short program is cheap if it lies within one block, but the tracker decodes a whole one at
// once.
#define FULL_JOURNAL_BYTES (1 << 20)
#define FULL_TEXT_BYTES (256 << 10)
#define URGENT_WAIT_NS (20 * MS)
#define LAUNCH_INTERVAL_NS (400 * MS)
#define ROUTINE_WAIT_NS (400 * MS)

// ---- Finishing blocks ----

// Halts until the next turn, so that what is lost is one gap. No write will wake the tracker to see
// the error, so this does.
static void refuse(struct output *output, int error) {
    eventfd_write(output->writer->stored_fd, 1);
    output->is_halted = true;
    output->error = error;
}

// Hands the block in `output->plain` to the writer. Returns false if it is dropped.
static bool queue(struct output *output, enum block_target target, const struct pm_block *block) {
    struct record_counts counts = output->in_block[target];
    output->in_block[target] = (struct record_counts){0};
    if (!output->has_file[SAMPLE_FILE]) {  // the journal, if any, is for the tracker alone
        record_counts_add(&output->dropped, counts);
        counts = (struct record_counts){0};
    }
    bool is_queued = false;
    if (output->has_file[target] && !output->is_halted) {
        int error = block_writer_add(output->writer, target, block, &output->plain, counts);
        if (error)
            refuse(output, -error);
        is_queued = !error;
    }
    record_counts_add(is_queued ? &output->queued : &output->dropped, counts);
    return is_queued;
}

static void queue_journal(struct output *output) {
    struct pm_block block = output->journal.block;
    if (!block.count)
        return;
    if (output->haste >= LAUNCH_NEWS)
        output->launches_told_ns = block.last_ns;
    output->haste = NO_NEWS;
    journal_finish(&output->journal, &output->plain);
    if (queue(output, JOURNAL_FILE, &block))
        return;
    output_add_overflow(output, block.first_ns, now_ns());  // the next block tells of the gap
    output->wall_offset_ns = 0;                             // and gives the clock again
}

static void queue_map_stacks(struct output *output) {
    struct pm_block block = output->map_stacks.block;
    if (!block.count)
        return;
    sample_writer_finish(&output->map_stacks, &output->plain);
    queue(output, STACK_FILE, &block);
}

static void queue_samples(struct output *output, struct sample_writer *writer,
                          enum block_target target) {
    struct pm_block block = writer->block;
    if (!block.count)
        return;
    intern_clear(&output->held_threads);
    sample_writer_finish(writer, &output->plain);
    queue(output, target, &block);
}

// The journal goes first, so that no stored sample is ahead of the events that explain it.
static void queue_all(struct output *output) {
    queue_journal(output);
    queue_samples(output, &output->samples, SAMPLE_FILE);
    queue_samples(output, &output->waits, WAIT_FILE);
}

static bool has_waited(const struct pm_block *block, uint64_t wait_ns, uint64_t horizon_ns) {
    return block->count && block->first_ns + wait_ns <= horizon_ns;
}

static void advance_to(struct output *output, uint64_t horizon_ns) {
    const struct pm_block *unfinished = &output->journal.block;
    output->queued_ns = unfinished->count ? unfinished->first_ns - 1 : horizon_ns;
}

static uint64_t journal_wait_ns(const struct output *output, bool has_wakeup_event) {
    // Without the probe's wakeup event, samples are all that tells of some changes.
    if (output->haste == URGENT_NEWS || !has_wakeup_event)
        return URGENT_WAIT_NS;
    if (output->haste == LAUNCH_NEWS) {
        uint64_t first_ns = output->journal.block.first_ns;
        uint64_t due_ns = output->launches_told_ns + LAUNCH_INTERVAL_NS;
        return due_ns > first_ns + URGENT_WAIT_NS ? due_ns - first_ns : URGENT_WAIT_NS;
    }
    return output->haste == ROUTINE_NEWS ? ROUTINE_WAIT_NS : SAMPLE_WAIT_NS;
}

void output_queue_due(struct output *output, uint64_t horizon_ns, bool has_wakeup_event) {
    if (has_waited(&output->map_stacks.block, SAMPLE_WAIT_NS, horizon_ns))
        queue_map_stacks(output);
    if (has_waited(&output->samples.block, SAMPLE_WAIT_NS, horizon_ns) ||
        (output->waits.block.count && output->first_wait_ns + SAMPLE_WAIT_NS <= horizon_ns))
        queue_all(output);
    else if (has_waited(&output->journal.block, journal_wait_ns(output, has_wakeup_event),
                        horizon_ns))
        queue_journal(output);
    advance_to(output, horizon_ns);
    block_writer_wake(output->writer);
}

void output_flush(struct output *output, uint64_t horizon_ns, struct write_barrier *barrier,
                  struct pm_progress *progress) {
    queue_map_stacks(output);
    queue_all(output);
    advance_to(output, horizon_ns);
    output_report(output, progress);
    block_writer_add_barrier(output->writer, barrier);
    if (barrier->fds[JOURNAL_FILE] < 0)
        return;
    for (int i = 0; i < FILE_COUNT; i++)
        output->has_file[i] = barrier->fds[i] >= 0;
    output->is_halted = false;
    output->error = 0;
}

// ---- The journal ----

void output_hurry(struct output *output, enum haste haste) {
    if (haste > output->haste)
        output->haste = haste;
}

static bool is_new_cgroup(struct output *output, uint64_t id) {
    uint64_t *known = &output->seen_cgroups[id % SEEN_CGROUPS];
    bool is_new = *known != id;
    *known = id;
    return is_new;
}

static enum haste haste_of(struct output *output, const struct pm_entry *entry) {
    switch (entry->kind) {
    case PM_SEEN:
    case PM_FUNCTION:
        return NO_NEWS;
    case PM_MMAP:
        return entry->flags & PROT_EXEC ? LAUNCH_NEWS : ROUTINE_NEWS;
    case PM_UNMAPPED:
    case PM_MOVED:
    case PM_IMPLICIT_UNMAP:
    case PM_MAP_FIXED_BEGIN:
    case PM_SYSCALL_BEGIN:
        return ROUTINE_NEWS;
    case PM_OBSERVED:
        return is_new_cgroup(output, entry->values[PM_OBSERVED_CGROUP]) ? URGENT_NEWS : LAUNCH_NEWS;
    case PM_BUDGET:
    case PM_CLOCK:
        return URGENT_NEWS;
    default:
        return LAUNCH_NEWS;
    }
}

void output_add_entry(struct output *output, struct pm_entry entry, const void *text, size_t size) {
    output_hurry(output, haste_of(output, &entry));
    output->news += entry.kind != PM_SEEN;
    journal_add(&output->journal, entry, text, size);
    if (journal_size(&output->journal) >= FULL_JOURNAL_BYTES ||
        output->journal.texts.keys.size >= FULL_TEXT_BYTES) {
        queue_journal(output);
        block_writer_wake(output->writer);
    }
}

void output_add_event(struct output *output, struct pm_entry entry, const void *text, size_t size) {
    output->in_block[JOURNAL_FILE].map_events++;
    output_add_entry(output, entry, text, size);
}

void output_add_overflow(struct output *output, uint64_t since_ns, uint64_t until_ns) {
    output_hurry(output, URGENT_NEWS);
    output->news++;
    journal_add_overflow(&output->journal, since_ns, until_ns);
}

// NTP's gradual corrections move CLOCK_MONOTONIC too, so the offset changes only in steps.
void output_check_clock(struct output *output, uint64_t time_ns) {
    uint64_t failures = block_writer_report(output->writer).journal_failures;
    if (failures != output->journal_failures) {  // the last PM_CLOCK may be among what was lost
        output->journal_failures = failures;
        output->wall_offset_ns = 0;
    }
    uint64_t before_ns = now_ns();
    uint64_t wall_ns = clock_ns(CLOCK_REALTIME) - before_ns;
    if (wall_ns - output->wall_offset_ns + MS < 2 * MS)
        return;
    uint64_t boot_ns = clock_ns(CLOCK_BOOTTIME) - before_ns;
    if (now_ns() - before_ns > MS / 4)
        return;  // we were interrupted
    output->wall_offset_ns = wall_ns;
    struct pm_entry clock = {
        .kind = PM_CLOCK,
        .time_ns = time_ns,
        .values = {[PM_CLOCK_WALL_NS] = wall_ns, [PM_CLOCK_BOOT_NS] = boot_ns},
    };
    output_add_entry(output, clock, NULL, 0);
}

// This is how the tracker hears of a process that runs without ever mapping anything.
static void add_seen(struct output *output, const struct pm_sample *sample) {
    struct pm_entry seen = {
        .kind = PM_SEEN,
        .pid = sample->pid,
        .tid = sample->tid,
        .time_ns = sample->time_ns,
        .values = {[PM_SEEN_STACK_POINTER] = sample->stack_pointer},
    };
    uint32_t *known = &output->seen_pids[sample->pid % SEEN_PIDS];
    if (*known != sample->pid)
        output_hurry(output, LAUNCH_NEWS);
    *known = sample->pid;
    output_add_entry(output, seen, NULL, 0);
}

// ---- Samples ----

static void count_sample(struct output *output, const struct pm_sample *sample) {
    output->in_block[SAMPLE_FILE].samples++;
    output->in_block[SAMPLE_FILE].data_samples += sample->is_data;
}

static void queue_if_full(struct output *output) {
    if (!sample_writer_is_full(&output->samples) && !sample_writer_is_full(&output->waits))
        return;
    queue_all(output);
    block_writer_wake(output->writer);
}

void output_add_sample(struct output *output, const struct pm_sample *sample) {
    count_sample(output, sample);
    if (sample_writer_add(&output->samples, sample))
        add_seen(output, sample);
    queue_if_full(output);
}

void output_announce_held(struct output *output, const struct pm_sample *sample) {
    uint32_t thread[] = {sample->pid, sample->tid, sample->is_data};
    uint32_t next_number = output->held_threads.count;
    if (intern_fixed(&output->held_threads, thread, sizeof thread) == next_number)
        add_seen(output, sample);
}

void output_add_held(struct output *output, const struct pm_sample *sample) {
    count_sample(output, sample);
    sample_writer_add(&output->samples, sample);
    queue_if_full(output);
}

void output_add_map_stack(struct output *output, const struct pm_sample *stack) {
    sample_writer_add(&output->map_stacks, stack);
    if (!sample_writer_is_full(&output->map_stacks))
        return;
    queue_map_stacks(output);
    block_writer_wake(output->writer);
}

void output_add_wait(struct output *output, const struct pm_sample *record) {
    if (!output->waits.block.count)
        output->first_wait_ns = record->time_ns;
    sample_writer_add(&output->waits, record);
    struct pm_block *block = &output->waits.block;
    if (is_interval(record) && record->time_ns - record->period < block->first_ns)
        block->first_ns = record->time_ns - record->period;
    output->in_block[WAIT_FILE].waits++;
    queue_if_full(output);
}

void output_add_unsampled(struct output *output, const struct pm_sample *record) {
    sample_writer_add(&output->samples, record);
    queue_if_full(output);
}

// ---- Counters ----

void output_report(const struct output *output, struct pm_progress *progress) {
    struct record_counts waiting = output->queued;
    for (int i = 0; i < FILE_COUNT; i++)
        record_counts_add(&waiting, output->in_block[i]);
    progress->waiting_samples += waiting.samples;
    progress->waiting_data_samples += waiting.data_samples;
    progress->waiting_map_events += waiting.map_events;
    progress->unstored =
        output->dropped.samples + output->dropped.map_events + output->dropped.waits;
    progress->unstored_samples = output->dropped.samples;
    progress->journalled_ns = output->queued_ns;
    progress->news = output->news;
    progress->error = output->error;
}

void output_report_writes(const struct write_report *writes, struct pm_progress *progress) {
    struct record_counts done = writes->written;
    record_counts_add(&done, writes->failed);
    progress->waiting_samples -= done.samples;
    progress->waiting_data_samples -= done.data_samples;
    progress->waiting_map_events -= done.map_events;
    progress->samples = writes->written.samples;
    progress->data_samples = writes->written.data_samples;
    progress->map_events = writes->written.map_events;
    progress->unstored += writes->failed.samples + writes->failed.map_events + writes->failed.waits;
    progress->unstored_samples += writes->failed.samples;
    progress->sample_bytes = writes->file_bytes[SAMPLE_FILE];
    progress->wait_bytes = writes->file_bytes[WAIT_FILE];
    progress->journal_bytes = writes->file_bytes[JOURNAL_FILE];
    if (writes->unwritten_ns <= progress->journalled_ns)
        progress->journalled_ns = writes->unwritten_ns - 1;
    if (writes->error)
        progress->error = writes->error;
}

void output_deinit(struct output *output) {
    sample_writer_deinit(&output->samples);
    sample_writer_deinit(&output->map_stacks);
    sample_writer_deinit(&output->waits);
    journal_deinit(&output->journal);
    buffer_deinit(&output->plain);
    intern_deinit(&output->held_threads);
}
