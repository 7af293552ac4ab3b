// What Python calls in tracker/: two ways in which the tracker is spared most of a block's entries.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// ---- Applying a burst of mmaps and munmaps in one step (burst.c) ----

struct pm_mapping {
    uint64_t start, end, offset, born_ns, reported_ns, died_ns;
    int32_t backing;
    uint16_t perms, is_file;
};

// What a mapping shows, as journal entries give it.
struct pm_backing {
    uint64_t inode, device;
    uint32_t text, is_huge;
};

// An address space's clock, its total size, and when that last agreed with total_vm.
struct pm_tally {
    uint64_t now_ns;
    int64_t size;
    uint64_t verified_ns;
    bool is_inexact;
};

enum pm_burst_view {
    PM_ENTRIES,
    PM_TOUCHED,  // ranges, sorted and apart
    PM_BACKINGS,
    // Once it has been played:
    PM_DEATHS,    // for each mapping that was lent, a time or 0
    PM_LASTING,   // mappings. Those that were lent have a `died_ns`
    PM_FLEETING,  // mappings that both began and ended
    PM_REMOVED,   // ranges that have lost older memory
    PM_EXTENTS,   // new memory that lasts: start, end, birth and first address
    PM_CHANGES,   // as they are stored
    PM_BURST_VIEWS
};

struct pm_burst;

// Makes a burst of those among these journal entries that are of one process.
struct pm_burst *pm_burst_new(const uint8_t *entries, size_t count, uint32_t pid);
void pm_burst_free(struct pm_burst *burst);
// Applies the burst, once. `lent` are the mappings in PM_TOUCHED, sorted, and `backings` has a
// number for each of PM_BACKINGS. Returns 1, or 0 if it meets a case that only the tracker knows.
int pm_burst_play(struct pm_burst *burst, const struct pm_mapping *lent, size_t count,
                  const int32_t *backings, struct pm_tally *tally);
const void *pm_burst_view(const struct pm_burst *burst, enum pm_burst_view view, size_t *size);

// ---- Cutting out the changes of short programs (slices.c) ----

// The flags that the PM_EXEC of a short program is given.
enum { PM_EXEC_SHORT = 1, PM_EXEC_SAMPLED = 2 };
// The flag of a PM_FORK that stands for its PM_FORKED too, which spares copying the space.
enum { PM_FORK_SHARES_MM = 1 };

struct pm_slice {
    uint64_t first_ns, last_ns, count;
};

enum pm_slice_view {
    PM_REST,            // the entries that the tracker is to take now
    PM_SLICES,          // one for each PM_EXEC_SHORT among those
    PM_SLICED,          // the entries of each slice in turn
    PM_SLICE_BACKINGS,  // that those number
    PM_SLICE_VIEWS
};

struct pm_slices;

// Cuts up the entries of a block that has no PM_OVERFLOW. `vdso_text` is the number of "[vdso]".
struct pm_slices *pm_slices_new(const uint8_t *entries, size_t count, uint32_t vdso_text);
void pm_slices_free(struct pm_slices *slices);
const void *pm_slices_view(const struct pm_slices *slices, enum pm_slice_view view, size_t *size);
