// What Python calls in query/: building a call tree from samples, and adding them up.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "format/api.h"

// ---- The call-tree builder (call_tree.c) ----
//
// It works in rounds: clear, add blocks, cut and label the threads, cut and label the sites, read.
// To cut is to give each key its span of `cuts`, which are sorted times. That makes PM_PIECES, the
// stretches between cuts that were sampled. To label is to give each piece a number.

struct pm_thread {
    uint32_t pid, tid, event;
};

enum pm_site_kind { PM_USER_SITE, PM_KERNEL_SITE, PM_FUNCTION_SITE, PM_MARKER_SITE };

// A caller's address is within its call. Only the user's sites have a pid. Python's have a function
// and a line for an address. A marker is PM_GAP or, as the outermost of a truncated stack,
// PM_ENDS_UNKNOWN or PM_RUNTIME_CUT.
struct pm_site {
    uint64_t address;
    uint32_t pid;
    uint16_t kind, is_caller;
};

struct pm_span {
    uint32_t start, end;
};

struct pm_piece {
    uint64_t time_ns, key;
};

// Nodes are numbered from 1, each after its parent. 0 is the root.
struct pm_node {
    uint32_t parent, label;
};

struct pm_total {
    uint32_t thread, node;
    uint64_t count, period;
};

struct pm_stacked {
    uint64_t time_ns, period, ip, address;
    uint32_t thread, node;
    uint64_t cpu;
};

// PM_LEAVES are totals too, with the label of the leaf for a node.
enum pm_view { PM_THREADS, PM_SITES, PM_PIECES, PM_NODES, PM_TOTALS, PM_LEAVES, PM_STACKED };
// A label that drops a sample or a frame; a flag for one that drops a frame with no caller; a flag
// for one that drops a frame with no callee, or whose caller has that label too; and a flag for a
// frame that is sought. A sample with no frame left is dropped.
enum {
    PM_SKIP = 0x0fffffff,
    PM_UNLESS_OUTERMOST = 0x40000000,
    PM_UNLESS_INNERMOST = 0x20000000,
    PM_SOUGHT = 0x10000000,
};

struct pm_call_tree;

// Makes a builder that keeps `depth` frames from the leaf and, if it `seeks`, only the samples that
// have a frame that is sought.
struct pm_call_tree *pm_call_tree_new(uint32_t depth, bool seeks);
void pm_call_tree_free(struct pm_call_tree *builder);
// Begins a round. Only PM_NODES are kept from the last.
void pm_call_tree_clear(struct pm_call_tree *builder);
// Adds a block's samples. Returns 1 if it has enough for a round.
int pm_call_tree_add(struct pm_call_tree *builder, struct pm_samples *samples, uint64_t since_ns,
                     uint64_t until_ns, bool with_data);
int pm_call_tree_cut_threads(struct pm_call_tree *builder, const struct pm_span *spans,
                             const uint64_t *cuts);
int pm_call_tree_label_threads(struct pm_call_tree *builder, const uint32_t *labels);
int pm_call_tree_cut_sites(struct pm_call_tree *builder, const struct pm_span *spans,
                           const uint64_t *cuts);
// A piece may stand for several frames. Its labels run from its bound to the next, outermost first.
int pm_call_tree_label_sites(struct pm_call_tree *builder, const uint32_t *bounds,
                             const uint32_t *labels);
// Counts the samples of every round so far that had no frame left.
uint64_t pm_call_tree_frameless(const struct pm_call_tree *builder);
// Returns an array, and its size in bytes. It lasts until the next call of another kind.
const void *pm_call_tree_view(const struct pm_call_tree *builder, enum pm_view view, size_t *size);

// ---- The figures of a report (shares.c) ----

struct pm_sum {
    uint64_t count, period;
};

struct pm_share {
    struct pm_sum self, total;
};

// Adds the totals of the chosen threads to `sums`. Here and below, an array by node starts with
// node 1.
void pm_sum_by_node(const struct pm_total *totals, size_t count, const bool *takes_thread,
                    struct pm_sum *sums);
// Adds up each row's self and total. A node whose row is out of range is in none. Recursion counts
// once in a row's total.
int pm_shares(const struct pm_node *nodes, uint32_t count, const struct pm_sum *sums,
              const uint32_t *rows, struct pm_share *shares, uint32_t row_count);

// ---- Load over time (load.c) ----

// What one series has in one step of the wall clock. Steps are counted from 1970.
struct pm_cell {
    int64_t step;
    double amount;
    uint32_t series, count;
};

struct pm_clock_sync {
    uint64_t since_ns;
    int64_t wall_offset_ns;
};

struct pm_load;

struct pm_load *pm_load_new(int64_t step_ns);
void pm_load_free(struct pm_load *load);
void pm_load_clear(struct pm_load *load);
// Adds samples, which are in time order. The two arrays are by thread. There is at least one clock
// sync.
int pm_load_add_samples(struct pm_load *load, const struct pm_stacked *samples, size_t count,
                        const uint32_t *series_of, const bool *is_timed,
                        const struct pm_clock_sync *syncs, size_t sync_count);
// Adds the cells of a load whose step divides this one's. The two arrays are by its series, and
// PM_SKIP leaves one out.
int pm_load_add_cells(struct pm_load *load, const struct pm_cell *cells, size_t count,
                      int64_t step_ns, const uint32_t *series_of, const double *scales,
                      size_t series_count);
// Returns the cells, and their size in bytes.
const void *pm_load_cells(const struct pm_load *load, size_t *size);
