#include "drain/hot_pages.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/hash.h"

#define WAYS 8  // the slots that a page may take, the latest first

void hot_pages_add(struct hot_pages *pages, const struct pm_sample *sample) {
    if (sample->address >> 63)
        return;  // the kernel's
    if (!pages->slots && !(pages->slots = calloc(PM_HOT_PAGES, sizeof *pages->slots)))
        return;
    uint64_t mask = -(uint64_t)getpagesize();
    struct pm_hot_page page = {sample->address & mask, sample->physical & mask, sample->pid, 1};
    uint64_t hash = fibonacci_hash(page.address >> 12 ^ (uint64_t)page.pid << 40);
    struct pm_hot_page *set = pages->slots + (hash >> 48) % (PM_HOT_PAGES / WAYS) * WAYS;
    size_t at = 0;
    for (size_t i = 0; i < WAYS; i++) {
        if (set[i].address == page.address && set[i].pid == page.pid) {
            at = i;
            page.count += set[i].count;
            break;
        }
        if (set[i].count <= set[at].count)
            at = i;
    }
    memmove(set + 1, set, at * sizeof *set);
    set[0] = page;
}

size_t hot_pages_read(struct hot_pages *pages, struct pm_hot_page *to) {
    size_t count = 0;
    for (size_t i = 0; pages->slots && i < PM_HOT_PAGES; i++) {
        if (pages->slots[i].count)
            to[count++] = pages->slots[i];
        // Halving the counts makes a page that has cooled give way.
        pages->slots[i].count -= pages->slots[i].count / 2;
    }
    return count;
}

void hot_pages_deinit(struct hot_pages *pages) {
    free(pages->slots);
}
