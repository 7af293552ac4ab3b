// Bursts, built with ASan and UBSan. tests/unit/tracker/test_storms.py holds the results to the
// tracker's. Usage: burst_test CASE
#include <assert.h>

#include "cases.h"
#include "records.h"
#include "tracker/api.h"

#define EVENTS 300
#define PAGES 64

static uint64_t covered(const struct pm_burst *burst, enum pm_burst_view view, size_t stride) {
    size_t size;
    const uint8_t *bytes = pm_burst_view(burst, view, &size);
    uint64_t sum = 0, last = 0;
    for (size_t at = 0; at < size; at += stride) {
        const uint64_t *range = (const uint64_t *)(bytes + at);
        assert(last <= range[0] && range[0] < range[1]);
        sum += (last = range[1]) - range[0];
    }
    return sum;
}

static void mappings_and_memory_stay_sorted_and_add_up(void) {
    int played = 0;
    for (int round = 0; round < 2000; round++) {
        struct pm_entry entries[EVENTS];
        uint64_t pages = 0xff00;
        for (uint64_t i = 0; i < EVENTS; i++) {
            uint64_t start = random_word() % (PAGES - 8);
            uint64_t length = 1 + random_word() % 8;
            uint64_t mask = ((1ull << length) - 1) << start;
            bool maps = random_word() % 2;
            pages = maps ? pages | mask : pages & ~mask;
            entries[i] = (struct pm_entry){
                maps ? PM_MMAP : PM_UNMAPPED,
                maps ? random_word() % 8 : 1,
                1,
                1,
                0,
                i,
                {start, start + length, 0, 0, maps ? 0 : __builtin_popcountll(pages)}};
        }
        if (round % 2)
            ((uint8_t *)entries)[random_word() % sizeof entries] = (uint8_t)random_word();
        struct pm_burst *burst = pm_burst_new((const uint8_t *)entries, EVENTS, 1);
        struct pm_tally tally = {.size = 8};
        int outcome = pm_burst_play(burst, &(struct pm_mapping){.start = 8, .end = 16}, 1,
                                    (int32_t[EVENTS]){0}, &tally);
        assert(outcome == 1 || (round % 2 && !outcome));
        if (outcome) {
            assert(covered(burst, PM_LASTING, sizeof(struct pm_mapping)) == (uint64_t)tally.size);
            assert(covered(burst, PM_EXTENTS, 4 * sizeof(uint64_t)) <= (uint64_t)tally.size);
        }
        played += outcome;
        pm_burst_free(burst);
    }
    assert(played > 1000 && played < 2000);
}

MAIN((void)0, (void)0, CASE(mappings_and_memory_stay_sorted_and_add_up))
