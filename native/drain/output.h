// Gathers samples and journal entries into blocks, and hands each to the block writer when it is
// full or has waited long enough.
#pragma once

#include "drain/api.h"
#include "drain/block_writer.h"
#include "format/journal.h"
#include "format/sample_block.h"

#define SAMPLE_WAIT_NS (1000 * MS)
#define SEEN_PIDS 1024
#define SEEN_CGROUPS 1024

// How soon the tracker should hear of a journal block, by the most pressing entry in it.
enum haste {
    NO_NEWS,       // only that known processes were sampled, and in which functions
    ROUTINE_NEWS,  // changes to memory that is not code, on which nobody acts
    LAUNCH_NEWS,  // processes and code. After a lull that is urgent, but it is cheaper by the batch
    URGENT_NEWS,  // what the recorder must act on while a process or a cgroup is still there
};

struct output {
    struct sample_writer samples, map_stacks, waits;
    uint64_t first_wait_ns;  // when the first in its block ended
    struct journal journal;
    struct buffer plain;
    // The threads whose PM_SEEN went ahead of a sample that the unwinder holds.
    struct intern held_threads;
    uint32_t seen_pids[SEEN_PIDS];
    uint64_t seen_cgroups[SEEN_CGROUPS];
    enum haste haste;           // of the journal block
    uint64_t launches_told_ns;  // when a block with LAUNCH_NEWS or more was last finished
    uint64_t wall_offset_ns;    // as the journal last gave it
    uint64_t journal_failures;  // the writer's count, when it was last read

    struct block_writer *writer;
    bool has_file[FILE_COUNT];
    bool is_halted;
    int error;  // why the writer has refused a block since the last turn, or 0

    struct record_counts in_block[FILE_COUNT];  // in the blocks that are being filled
    struct record_counts queued, dropped;       // of all the blocks that are finished
    uint64_t news;                              // as in pm_progress
    uint64_t queued_ns;  // every map event up to this time has gone to the writer
};

// Raises the haste of the journal block.
void output_hurry(struct output *output, enum haste haste);
// Adds a map event that came from a ring.
void output_add_event(struct output *output, struct pm_entry entry, const void *text, size_t size);
// Adds any other journal entry.
void output_add_entry(struct output *output, struct pm_entry entry, const void *text, size_t size);
// Records that map events may be missing from this interval.
void output_add_overflow(struct output *output, uint64_t since_ns, uint64_t until_ns);
// Adds a PM_CLOCK if the wall clock has been set, or the machine has slept.
void output_check_clock(struct output *output, uint64_t time_ns);

// Adds a sample, and a PM_SEEN if it is its thread's first in the block.
void output_add_sample(struct output *output, const struct pm_sample *sample);
// These do the same in two steps, for a sample that the unwinder holds. The journal is in time
// order, and cannot wait for it.
void output_announce_held(struct output *output, const struct pm_sample *sample);
void output_add_held(struct output *output, const struct pm_sample *sample);
// Adds the stack of a change to a map, or of a crash.
void output_add_map_stack(struct output *output, const struct pm_sample *stack);
// Adds a record of a wait, or of who ended one.
void output_add_wait(struct output *output, const struct pm_sample *record);
// Adds a PM_UNSAMPLED record, which does not count as a sample.
void output_add_unsampled(struct output *output, const struct pm_sample *record);

// Queues the blocks that have waited long enough by `horizon_ns`, which the drain has reached.
void output_queue_due(struct output *output, uint64_t horizon_ns, bool has_wakeup_event);
// Queues every block, and then the barrier, at which it turns to the files that the barrier names.
// It fills its own part of `progress` as of just before the turn, as output_report does.
void output_flush(struct output *output, uint64_t horizon_ns, struct write_barrier *barrier,
                  struct pm_progress *progress);

// Fills the counters of what is stored, taking all that was ever queued to be still waiting.
void output_report(const struct output *output, struct pm_progress *progress);
// Then corrects them by what the writer has done.
void output_report_writes(const struct write_report *writes, struct pm_progress *progress);

void output_deinit(struct output *output);
