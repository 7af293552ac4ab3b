// Takes the kernel's records in time order, and turns them into blocks of samples and of journal.
// All zeros is a sink with no files yet.
#pragma once

#include "hot_pages.h"
#include "journal.h"
#include "notices.h"
#include "ring.h"
#include "sample_block.h"
#include "unsampled.h"
#include "unwinder.h"

#define SEEN_PIDS 1024

struct sink {
    struct buffer sources;  // the sampling events, sorted by id
    size_t latest_source;
    uint8_t *rounds;  // by tid, the latest round of attaching that has sampled it; NULL while there is one
    uint8_t *births;  // by tid, PM_WAS_BORN and PM_GAVE_BIRTH; NULL unless they are watched

    struct unwinder unwinder;
    struct intern held_threads;  // those that the journal has been told of, among the samples that it holds
    struct unsampled unsampled;
    struct sample_writer samples;
    uint64_t unsampled_records;  // how many of those that `samples` holds are no samples
    struct journal journal;
    struct notices notices;
    struct hot_pages hot_pages;
    uint64_t journal_events;  // how many of the journal's entries are the kernel's
    bool has_news;            // the journal has something that the tracker should act on
    bool has_routine_news;    // it has changes to memory that is not code
    uint32_t seen_pids[SEEN_PIDS];
    struct block_file sample_file, journal_file;
    struct buffer plain;
    bool is_halted;
    uint64_t wall_offset_ns;  // as the journal last gave it

    struct pm_progress progress;
    uint64_t launch_ns;   // the latest fork or executable file mapping
    uint64_t stirred_ns;  // the latest map event of any kind, or sample that could have made a notice
    bool stored;          // a file has grown; the owner resets this
};

int sink_add_source(struct sink *sink, uint64_t id, uint16_t event, uint64_t period, uint16_t fields, uint8_t round);
void sink_scale_source(struct sink *sink, uint64_t id, double scale);
void sink_forget_sources(struct sink *sink);
int sink_watch_births(struct sink *sink, bool on);
uint8_t sink_take_births(struct sink *sink, uint32_t tid);
// Takes the record at the ring's tail.
void sink_take(struct sink *sink, struct ring *ring);
void sink_take_procfs_record(struct sink *sink, uint64_t time_ns, const uint8_t *text, size_t size);
// Map events may be missing from this interval.
void sink_take_overflow(struct sink *sink, uint64_t since_ns, uint64_t until_ns);
// Tells the journal if the wall clock has been set, or the machine has slept.
void sink_check_clock(struct sink *sink, uint64_t time_ns);

// As unsampled_settle, and takes the records that it makes.
void sink_settle_unsampled(struct sink *sink, uint64_t time_ns, bool is_last);
// Takes what the unwinder has finished, and whatever it holds from before `overdue_ns`.
void sink_take_unwound(struct sink *sink, uint64_t overdue_ns);

void sink_store_journal(struct sink *sink);
// Stores the journal too, and first: a stored sample is never ahead of the events that explain it.
void sink_store_samples(struct sink *sink);
void sink_deinit(struct sink *sink);
