// Groups samples that must get the same names, so that Python names each group once.
#include <errno.h>

#include "intern.h"
#include "perfmapd.h"

struct key {
    uint64_t ip, epoch;
    uint32_t pid, tid, callers;
    uint16_t event, in_kernel;
};

struct total {
    uint64_t time_ns, period, count;
};

struct pm_tally {
    const struct pm_cut *cuts;
    size_t cut_count;
    bool by_stack, with_data;
    uint64_t since_ns, until_ns;
    struct intern keys, callers;
    struct buffer totals;  // one for each key
};

struct pm_tally *pm_tally_new(const struct pm_cut *cuts, size_t count, bool by_stack, bool with_data,
                              uint64_t since_ns, uint64_t until_ns) {
    struct pm_tally *tally = malloc(sizeof *tally);
    if (tally)
        *tally = (struct pm_tally){.cuts = cuts, .cut_count = count, .by_stack = by_stack, .with_data = with_data,
                                   .since_ns = since_ns, .until_ns = until_ns};
    return tally;
}

void pm_tally_free(struct pm_tally *tally) {
    if (!tally) return;
    intern_deinit(&tally->keys);
    intern_deinit(&tally->callers);
    buffer_deinit(&tally->totals);
    free(tally);
}

// How many cuts sort before the sample or with it. A cut for pid 0 is one for every process.
static size_t cuts_before(const struct pm_tally *tally, uint64_t pid, uint64_t time_ns) {
    size_t low = 0, high = tally->cut_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const struct pm_cut *cut = &tally->cuts[middle];
        if (cut->pid < pid || (cut->pid == pid && cut->time_ns <= time_ns)) low = middle + 1;
        else high = middle;
    }
    return low;
}

int pm_tally_add(struct pm_tally *tally, struct pm_samples *samples) {
    bool common_cuts = tally->cut_count && !tally->cuts[0].pid;
    for (struct pm_sample sample; pm_samples_next(samples, &sample);) {
        if (sample.time_ns < tally->since_ns || sample.time_ns > tally->until_ns) continue;
        if (sample.is_data && !tally->with_data) continue;
        struct key key = {.pid = sample.pid, .tid = sample.tid, .event = sample.event};
        key.epoch = cuts_before(tally, sample.pid, sample.time_ns);
        if (common_cuts) key.epoch += cuts_before(tally, 0, sample.time_ns);
        if (tally->by_stack) {
            key.ip = sample.ip;
            key.in_kernel = sample.in_kernel;
            key.callers = intern(&tally->callers, sample.callers, sample.depth * sizeof(uint64_t));
        }
        uint32_t number = intern(&tally->keys, &key, sizeof key);
        if (number * sizeof(struct total) >= tally->totals.size)
            buffer_add(&tally->totals, &(struct total){.time_ns = sample.time_ns}, sizeof(struct total));
        if (tally->keys.failed || tally->callers.failed || tally->totals.failed) return -ENOMEM;
        struct total *total = (struct total *)tally->totals.bytes + number;
        total->period += sample.period;
        total->count++;
    }
    return 0;
}

bool pm_tally_group(const struct pm_tally *tally, size_t index, struct pm_group *group) {
    if (index >= tally->totals.size / sizeof(struct total)) return false;
    size_t size;
    const struct key *key = intern_key(&tally->keys, (uint32_t)index, &size);
    const struct total *total = (const struct total *)tally->totals.bytes + index;
    *group = (struct pm_group){
        .first = {.time_ns = total->time_ns, .period = total->period, .ip = key->ip, .pid = key->pid,
                  .tid = key->tid, .event = key->event, .in_kernel = key->in_kernel},
        .count = total->count,
    };
    if (tally->by_stack) {
        group->first.callers = intern_key(&tally->callers, key->callers, &size);
        group->first.depth = (uint32_t)(size / sizeof(uint64_t));
    }
    return true;
}
