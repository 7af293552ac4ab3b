// Plays one process's run of mmaps and munmaps for the tracker, which could not keep up with a
// storm.
//
// It knows the plain cases of `report` and `unmap` in tracker/space.py, and must give what they
// would. At anything else it gives up, and the tracker takes the events one by one.
#include <errno.h>
#include <sys/mman.h>

#include "format/journal.h"
#include "tracker/api.h"

enum { MMAP = 1, MUNMAP, MPROTECT };  // of model/changes.py
#define PERMS (PM_MMAP_PROT | PM_MMAP_SHARED)

struct extent {
    uint64_t start, end, born_ns, first;
};

struct change {
    uint64_t time_ns;
    uint16_t kind;
    int16_t perms;
    int32_t backing;
    uint64_t start, end, other;
};

// Until a mapping ends, its `died_ns` is its place among those that were lent, plus one, or else 0.
struct pm_burst {
    struct buffer views[PM_BURST_VIEWS];
    struct intern backings;
    struct buffer numbers;  // for each entry, that of its backing
    struct pm_tally *tally;
};

#define ITEMS(view, type) ((type *)burst->views[view].bytes)
#define COUNT(view, type) (burst->views[view].size / sizeof(type))

static uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}
static uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

// Finds the items that overlap a range. They are sorted and apart, and each begins with a range.
static void find(const struct buffer *items, size_t size, struct address_range range, size_t *low,
                 size_t *high) {
    size_t count = items->size / size;
    *low = 0;
    for (size_t above = count; *low < above;) {
        size_t middle = (*low + above) / 2;
        if (((const struct address_range *)(items->bytes + middle * size))->end <= range.start)
            *low = middle + 1;
        else
            above = middle;
    }
    *high = *low;
    while (*high < count &&
           ((const struct address_range *)(items->bytes + *high * size))->start < range.end)
        ++*high;
}

static void splice(struct buffer *items, size_t size, size_t low, size_t high, const void *more,
                   size_t count) {
    if (!buffer_reserve(items, count * size))
        return;
    if (low + count != high)
        memmove(items->bytes + (low + count) * size, items->bytes + high * size,
                items->size - high * size);
    memcpy(items->bytes + low * size, more, count * size);
    items->size += (low + count - high) * size;
}

static void unite(struct buffer *ranges, struct address_range range) {
    size_t low, high;
    find(ranges, sizeof range, range, &low, &high);
    const struct address_range *known = (const struct address_range *)ranges->bytes;
    if (low < high)
        range = (struct address_range){min_u64(range.start, known[low].start),
                                       max_u64(range.end, known[high - 1].end)};
    splice(ranges, sizeof range, low, high, &range, 1);
}

static int outcome(const struct pm_burst *burst) {
    bool failed = burst->backings.failed || burst->numbers.failed;
    for (int i = 0; i < PM_BURST_VIEWS; i++)
        failed |= burst->views[i].failed;
    return failed ? -ENOMEM : 0;
}

struct pm_burst *pm_burst_new(const uint8_t *entries, size_t count, uint32_t pid) {
    struct pm_burst *burst = calloc(1, sizeof *burst);
    for (size_t i = 0; burst && i < count; i++) {
        struct pm_entry entry;
        memcpy(&entry, entries + i * sizeof entry, sizeof entry);
        if (entry.pid != pid)
            continue;
        struct pm_backing backing = {entry.values[PM_MMAP_INODE], entry.values[PM_MMAP_IDENTITY],
                                     entry.text, entry.flags & PM_MMAP_HUGETLB};
        buffer_add_u32(
            &burst->numbers,
            entry.kind == PM_MMAP ? intern_fixed(&burst->backings, &backing, sizeof backing) : 0);
        buffer_add(&burst->views[PM_ENTRIES], &entry, sizeof entry);
        if (entry.values[PM_START] < entry.values[PM_END])
            unite(&burst->views[PM_TOUCHED],
                  (struct address_range){entry.values[PM_START], entry.values[PM_END]});
    }
    if (!burst)
        return NULL;
    buffer_add(&burst->views[PM_BACKINGS], burst->backings.keys.bytes, burst->backings.keys.size);
    if (!outcome(burst))
        return burst;
    pm_burst_free(burst);
    return NULL;
}

void pm_burst_free(struct pm_burst *burst) {
    for (int i = 0; i < PM_BURST_VIEWS; i++)
        buffer_deinit(&burst->views[i]);
    intern_deinit(&burst->backings);
    buffer_deinit(&burst->numbers);
    free(burst);
}

const void *pm_burst_view(const struct pm_burst *burst, enum pm_burst_view view, size_t *size) {
    *size = burst->views[view].size;
    return burst->views[view].bytes;
}

static void add_change(struct pm_burst *burst, uint16_t kind, uint64_t start, uint64_t end,
                       const struct pm_mapping *of, uint64_t other) {
    struct change change = {
        burst->tally->now_ns, kind, of ? of->perms : -1, of ? of->backing : -1, start, end, other};
    buffer_add(&burst->views[PM_CHANGES], &change, sizeof change);
}

static struct pm_mapping remnant(struct pm_mapping mapping, uint64_t start, uint64_t end,
                                 uint64_t now_ns) {
    if (mapping.is_file)
        mapping.offset += start - mapping.start;
    mapping.start = start;
    mapping.end = end;
    mapping.born_ns = now_ns;
    mapping.died_ns = 0;
    return mapping;
}

// Puts a mapping, or nothing, in the place of those from `low` to `high`.
static void swap(struct pm_burst *burst, struct address_range range, size_t low, size_t high,
                 const struct pm_mapping *mapping) {
    struct pm_mapping *old = ITEMS(PM_LASTING, struct pm_mapping), fresh[3];
    uint64_t now_ns = burst->tally->now_ns;
    size_t count = 0;
    if (low < high && old[low].start < range.start)
        fresh[count++] = remnant(old[low], old[low].start, range.start, now_ns);
    if (mapping)
        fresh[count++] = *mapping;
    if (low < high && old[high - 1].end > range.end)
        fresh[count++] = remnant(old[high - 1], range.end, old[high - 1].end, now_ns);
    for (size_t i = low; i < high; i++) {
        uint64_t lent = old[i].died_ns;
        old[i].died_ns = now_ns;
        if (lent)
            ITEMS(PM_DEATHS, uint64_t)[lent - 1] = now_ns;
        else
            buffer_add(&burst->views[PM_FLEETING], &old[i], sizeof *old);
    }
    splice(&burst->views[PM_LASTING], sizeof *old, low, high, fresh, count);
}

static void add_memory(struct pm_burst *burst, uint64_t start, uint64_t end,
                       const struct pm_mapping *mapping) {
    struct extent extent = {start, end, mapping->born_ns, start};
    size_t low, high;
    find(&burst->views[PM_EXTENTS], sizeof extent, (struct address_range){start, end}, &low, &high);
    splice(&burst->views[PM_EXTENTS], sizeof extent, low, high, &extent, 1);
    burst->tally->size += (int64_t)(end - start);
    add_change(burst, MMAP, start, end, mapping, 0);
}

static void remove_memory(struct pm_burst *burst, uint64_t start, uint64_t end,
                          const struct pm_mapping *only) {
    size_t low, high, count = 0;
    find(&burst->views[PM_EXTENTS], sizeof(struct extent), (struct address_range){start, end}, &low,
         &high);
    struct extent *old = ITEMS(PM_EXTENTS, struct extent);
    struct extent rest[2];
    uint64_t own = 0;
    for (size_t i = low; i < high; i++)
        own += min_u64(old[i].end, end) - max_u64(old[i].start, start);
    if (own < end - start)
        unite(&burst->views[PM_REMOVED], (struct address_range){start, end});
    if (low < high && old[low].start < start) {
        rest[count] = old[low];
        rest[count++].end = start;
    }
    if (low < high && old[high - 1].end > end) {
        rest[count] = old[high - 1];
        rest[count++].start = end;
    }
    splice(&burst->views[PM_EXTENTS], sizeof *rest, low, high, rest, count);
    burst->tally->size -= (int64_t)(end - start);
    add_change(burst, MUNMAP, start, end, only, 0);
}

static bool is_more_of(const struct pm_mapping *part, const struct pm_mapping *mapping) {
    if (!part->is_file && !mapping->is_file)
        return true;
    bool may_forget_writes =
        !(mapping->perms & (PROT_WRITE | PM_MMAP_SHARED)) && (part->perms & PROT_WRITE);
    return part->backing == mapping->backing &&
           part->offset - part->start == mapping->offset - mapping->start &&
           !((part->perms ^ mapping->perms) & PM_MMAP_SHARED) && !may_forget_writes;
}

static bool report(struct pm_burst *burst, const struct pm_entry *entry, int32_t backing,
                   size_t low, size_t high) {
    uint64_t start = entry->values[PM_START], end = entry->values[PM_END], at = start;
    bool is_file = (uint32_t)entry->values[PM_MMAP_IDENTITY] != 0;
    struct pm_mapping mapping = {start,
                                 end,
                                 is_file ? entry->values[PM_MMAP_OFFSET] : 0,
                                 burst->tally->now_ns,
                                 entry->time_ns,
                                 0,
                                 backing,
                                 entry->flags & PERMS,
                                 is_file};
    for (size_t i = low; i < high; i++) {
        const struct pm_mapping *part = &ITEMS(PM_LASTING, struct pm_mapping)[i];
        if (!is_more_of(part, &mapping))
            return false;
        if (at < part->start)
            add_memory(burst, at, part->start, &mapping);
        at = part->end;
        if (part->perms != mapping.perms)
            add_change(burst, MPROTECT, max_u64(part->start, start), min_u64(part->end, end),
                       &mapping, !(part->perms & PM_MMAP_PROT));
    }
    if (at < end)
        add_memory(burst, at, end, &mapping);
    swap(burst, (struct address_range){start, end}, low, high, &mapping);
    return true;
}

static bool unmap(struct pm_burst *burst, const struct pm_entry *entry, size_t low, size_t high) {
    uint64_t start = entry->values[PM_START];
    uint64_t end = entry->values[PM_END];
    int64_t total = (int64_t)entry->values[PM_TOTAL_VM];
    const struct pm_mapping *old = ITEMS(PM_LASTING, struct pm_mapping);
    // There is one change for each unbroken run.
    for (size_t first = low, next; first < high; first = next) {
        for (next = first + 1; next < high && old[next].start == old[next - 1].end;)
            next++;
        remove_memory(burst, max_u64(old[first].start, start), min_u64(old[next - 1].end, end),
                      next == first + 1 ? &old[first] : NULL);
    }
    swap(burst, (struct address_range){start, end}, low, high, NULL);
    struct pm_tally *tally = burst->tally;
    if (total && tally->size == total)
        tally->verified_ns = tally->now_ns;
    bool is_a_new_mismatch = total && tally->size != total && !tally->is_inexact;
    return entry->flags == PM_CALL_MUNMAP && !is_a_new_mismatch;
}

int pm_burst_play(struct pm_burst *burst, const struct pm_mapping *lent, size_t count,
                  const int32_t *backings, struct pm_tally *tally) {
    burst->tally = tally;
    for (size_t i = 0; i < count; i++) {
        struct pm_mapping mapping = lent[i];
        mapping.died_ns = i + 1;
        buffer_add(&burst->views[PM_LASTING], &mapping, sizeof mapping);
        buffer_add_u64(&burst->views[PM_DEATHS], 0);
    }
    if (outcome(burst))
        return -ENOMEM;
    for (size_t i = 0, low, high; i < COUNT(PM_ENTRIES, struct pm_entry); i++) {
        const struct pm_entry *entry = &ITEMS(PM_ENTRIES, struct pm_entry)[i];
        struct address_range range = {entry->values[PM_START], entry->values[PM_END]};
        if (range.start >= range.end)
            return 0;
        tally->now_ns = max_u64(entry->time_ns, tally->now_ns + 1);
        find(&burst->views[PM_LASTING], sizeof *lent, range, &low, &high);
        uint32_t number = ((const uint32_t *)burst->numbers.bytes)[i];
        bool is_plain = false;
        if (entry->kind == PM_MMAP)
            is_plain = report(burst, entry, backings[number], low, high);
        else if (entry->kind == PM_UNMAPPED)
            is_plain = unmap(burst, entry, low, high);
        if (!is_plain)
            return 0;
    }
    return outcome(burst) ?: 1;
}
