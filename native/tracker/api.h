// What Python calls in tracker/: applying a burst of mmaps and munmaps in one step.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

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
    uint64_t now_ns, size, verified_ns;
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
