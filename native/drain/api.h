// What Python calls in drain/: the drain, which turns perf rings into files of blocks.
//
// The caller lends it two threads, one for pm_drain_run and one for pm_drain_write_blocks. Every
// other call but pm_drain_free may come from any thread. Only pm_drain_flush waits for the disk.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "java/api.h"
#include "perf/api.h"
#include "runtimes/api.h"
#include "unwind/api.h"
#include "waits/api.h"

// ---- Rings and events (drain.c) ----

struct pm_drain;

// Notices tell of what cannot wait for the tracker, on two channels.
enum {
    PM_FILES,      // executable mappings of files, and forks
    PM_GENERATED,  // other executable mappings; forks and execs; and PM_SEEN, with an address
    PM_CHANNELS
};

// Makes a drain. It adds to the eventfd `stored_fd` when the tracker has something to read, and to
// a channel's when that has notices.
struct pm_drain *pm_drain_new(int stored_fd, int files_fd, int generated_fd);
// Frees it. Blocks that were not flushed are not written.
void pm_drain_free(struct pm_drain *drain);

// Maps a ring of `size` bytes, a power of two, after the control page.
int pm_drain_add_ring(struct pm_drain *drain, int fd, size_t size, uint32_t cpu, enum pm_ring kind);
// Says which event the samples that bear `id` are of. `period` is 0 where they carry their own. A
// thread that has events from several rounds of attaching is sampled by the latest round's alone.
int pm_drain_add_event(struct pm_drain *drain, uint64_t id, uint16_t event, uint64_t period,
                       uint32_t fields, uint8_t round);
// Multiplies the periods of an event's samples from now on.
void pm_drain_scale_event(struct pm_drain *drain, uint64_t id, double scale);
// Forgets every event. They must all have been closed and flushed.
void pm_drain_forget_events(struct pm_drain *drain);
// Starts measuring the time that the event with PM_SWITCHES does not sample. A period of 0 stops
// that, which must be done while the event is disabled.
void pm_drain_measure_unsampled(struct pm_drain *drain, uint16_t event, uint64_t period_ns);

// Starts taking the messages of the BPF program that reads CPython, whose settings are in this map.
void pm_drain_read_python(struct pm_drain *drain, int settings_fd);

// Starts afresh, or stops, remembering the threads that FORK records name.
int pm_drain_watch_births(struct pm_drain *drain, bool on);
// Returns PM_WAS_BORN and PM_GAVE_BIRTH for a thread, and clears them.
uint8_t pm_drain_take_births(struct pm_drain *drain, uint32_t tid);

// Puts a PM_PROCFS into the journal, in order with the kernel's records. The tracker gets an urgent
// one within some milliseconds.
int pm_drain_add_procfs_record(struct pm_drain *drain, const uint8_t *text, size_t size,
                               bool is_urgent);

// Each process may make PM_BUDGET_RATE plain changes to its map a second, which are mmap, munmap
// and mprotect, and as many others. Beyond that it has a reserve of each.
enum { PM_BUDGET_RATE = 10000, PM_PLAIN_RESERVE = 10000000, PM_OTHER_RESERVE = 50000 };
// Says how far the tracker has got. While it is far behind, budgets are smaller.
void pm_drain_note_tracked(struct pm_drain *drain, uint64_t time_ns);

// Hands over the notices since the last call, laid out as a journal block. Returns the size. If
// that exceeds `room`, nothing was taken.
size_t pm_drain_take_notices(struct pm_drain *drain, int channel, uint8_t *to, size_t room);
// Says that a file has been captured, and is unlikely to change. Its mappings then wake nobody, and
// only the first and the last of those between two hand-overs are noticed.
void pm_drain_add_familiar_file(struct pm_drain *drain, uint64_t inode, uint64_t identity);
void pm_drain_forget_familiar_files(struct pm_drain *drain);
// Empties the rings, which brings the notices up to the present. It forces no block out.
void pm_drain_glance(struct pm_drain *drain);
// Asks where a process runs: each stretch of its code is noticed when it is sampled, ever more
// seldom unless `steadily`. Another `round`, from 1 to 127, starts over, and 0 stops it.
int pm_drain_spot(struct pm_drain *drain, uint32_t pid, uint8_t round, bool steadily);

struct pm_hot_page {
    uint64_t address, physical;  // as of its latest sample
    uint32_t pid, count;
};

enum { PM_HOT_PAGES = 4096 };
// Gives the pages with the most data samples of late. `to` has room for PM_HOT_PAGES.
size_t pm_drain_hot_pages(struct pm_drain *drain, struct pm_hot_page *to);

// ---- The two threads (loop.c) ----

// Drains the rings until pm_drain_stop.
void pm_drain_run(struct pm_drain *drain);
// Compresses and writes the blocks that the drain has queued, until pm_drain_stop.
void pm_drain_write_blocks(struct pm_drain *drain);
// Makes both return, without waiting for them. A last pm_drain_flush writes what is left.
void pm_drain_stop(struct pm_drain *drain);
// Lets the drain sleep for longer, since a PM_ROLE_WAKEUP event will wake it when a map changes.
void pm_drain_allow_idle(struct pm_drain *drain);
// Has it look at the rings as often as it does once it has seen a launch.
void pm_drain_expect_launch(struct pm_drain *drain);

// Return since when the drain has been in its present step, and since when the present block has
// been on its way to the disk, or 0 while there is none. They take no lock.
uint64_t pm_drain_busy_since_ns(const struct pm_drain *drain);
uint64_t pm_drain_writing_since_ns(const struct pm_drain *drain);

// ---- Files and counters (flush.c) ----

// How many bytes of uncompressed blocks may wait for the disk. At any more the drain halts with
// the error ENOBUFS, and counts what follows as unstored until the next turn.
enum { PM_MAX_QUEUED_BYTES = 67108864 };

struct pm_progress {
    uint64_t journalled_ns;  // the journal file holds every map event up to this time
    uint64_t sample_bytes, journal_bytes, wait_bytes;  // written to the present files
    uint64_t samples, map_events;                      // written
    uint64_t news;                                     // journal entries so far, but for PM_SEEN
    uint64_t cgroup_migrations;                        // moves between cgroups, of any process
    uint64_t waiting_samples, waiting_map_events;      // drained, and not yet written
    uint64_t data_samples, waiting_data_samples;       // among those samples
    uint64_t lost_samples, lost_map_events, overflows, throttles;
    uint64_t malformed, unstored;
    uint64_t over_budget;                   // map events that were left out
    uint64_t unstored_samples;              // among the unstored
    uint64_t lost_notices, lost_generated;  // on each channel
    // Samples of tasks that have no pid here, and loads and stores with no address.
    uint64_t skipped;
    uint64_t map_stacks, lost_map_stacks;  // as they are drained
    struct pm_stack_counts stacks;
    struct pm_runtime_counts python, java;
    struct pm_wait_counts waits;
    int error;  // the errno of a block that was lost on its way to the present files, or 0
};

struct pm_files {
    int samples_fd, journal_fd, stacks_fd, waits_fd;
};

// Writes all that has happened, after a short wait for any unwind rules that are needed. Then,
// unless `files` is NULL, turns to those empty files. With a `samples_fd` of -1 the journal is for
// the tracker alone, and everything counts as unstored. `progress` is as of just before the turn.
// It needs no thread in pm_drain_write_blocks.
void pm_drain_flush(struct pm_drain *drain, const struct pm_files *files,
                    struct pm_progress *progress);
// Reads the counters. If the drain is idle, this looks at the rings first.
void pm_drain_progress(struct pm_drain *drain, struct pm_progress *progress);
// Queues no more blocks until the next turn. Those that are queued are still written.
void pm_drain_halt(struct pm_drain *drain);

// ---- Unwinding (unwinding.c) ----

// With `walks`, starts unwinding the samples that have PM_STACK. The drain adds to the eventfd
// `asking_fd` when it has requests for rules, and to `pressure_fd` when it finds a ring of samples
// half full.
void pm_drain_unwind(struct pm_drain *drain, int asking_fd, int pressure_fd, bool walks);

// Gives a process's executable mappings as of a time that the drain has passed. What the drain has
// seen since then stands.
void pm_drain_lay_code(struct pm_drain *drain, uint32_t pid, uint64_t time_ns,
                       const struct pm_code *code, size_t count, bool is_whole);
// Forgets the mappings of a process that had ended by that time.
void pm_drain_forget_code(struct pm_drain *drain, uint32_t pid, uint64_t time_ns);
// Hands over the pids that were sampled while their mappings were not known.
size_t pm_drain_take_unknown_pids(struct pm_drain *drain, uint32_t *to, size_t room);

// Unwinds the samples that wait, as far as the known rules allow, and hands over the next requests.
size_t pm_drain_take_requests(struct pm_drain *drain, struct pm_rule_request *to, size_t room);
void pm_drain_tell_binary(struct pm_drain *drain, const struct pm_rule_request *request,
                          uint32_t binary);
// Answers requests with rules from pm_elf_rules. A stack ends where one is missing or malformed.
void pm_drain_tell_rules(struct pm_drain *drain, const struct pm_rule_request *requests,
                         size_t count, const uint8_t *rules, size_t size);
void pm_drain_forget_rules(struct pm_drain *drain);

// Has the unwinder ask, from now on, whether a program that runs generated code is a JVM.
void pm_drain_read_java(struct pm_drain *drain);
// As pm_drain_take_requests, which is what unwinds.
size_t pm_drain_take_java_requests(struct pm_drain *drain, struct pm_java_request *to, size_t room);
// See java/crossing.h and java/sites.h.
void pm_drain_tell_java_look(struct pm_drain *drain, uint32_t jvm, const struct pm_java_look *look,
                             const uint8_t *descriptions, size_t size);
void pm_drain_tell_java_sites(struct pm_drain *drain, const struct pm_java_request *requests,
                              size_t count, const uint8_t *answers, size_t size);

// ---- Waits (waiting.c) ----

// Says which frames to leave out of waits. Without BPF, `price_ns` is as in pm_wait_settings.
void pm_drain_take_waits(struct pm_drain *drain, const struct pm_scheduler *scheduler,
                         uint64_t price_ns);
// Copies a process's executable mappings, as far as they are known. Returns how many there are.
size_t pm_drain_code_of(struct pm_drain *drain, uint32_t pid, struct pm_code *to, size_t room);
// Reads a listed thread's stacks with no lock held, and stores its wait up to the drain's present.
// Returns how many bytes of stacks now wait for their rules.
uint64_t pm_drain_add_resting(struct pm_drain *drain, struct pm_scan *scan,
                              const struct pm_resting *resting);
// These two are for when there is no BPF. See waits/switches.h.
void pm_drain_assume_wait(struct pm_drain *drain, uint32_t pid, uint32_t tid, uint8_t state,
                          uint64_t since_ns);
void pm_drain_store_waits(struct pm_drain *drain, uint64_t shortest_ns);
