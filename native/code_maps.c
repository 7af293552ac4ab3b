#include "code_maps.h"

#include <sys/mman.h>
#include <zlib.h>

#define CHAINS 4096
#define SHARES_SPACE 1  // a flag of PM_FORKED
#define KEEPS_SOURCE 1  // of PM_MOVED

struct space {
    uint32_t tenant_count;
    uint64_t born_ns, changed_ns;
    uint64_t whole_ns;     // when it was last known to lack nothing; 0 if it never was
    struct code_map *map;  // NULL while it is empty
};

struct mm_user {
    struct mm_user *next;
    struct space *space;
    uint32_t pid;
    bool is_listed;  // among the strangers
};

static struct code_range *ranges_of(const struct code_map *map) { return (struct code_range *)map->ranges.bytes; }

static size_t count_of(const struct code_map *map) { return map ? map->ranges.size / sizeof(struct code_range) : 0; }

// The index of the first range that ends above the address.
static size_t first_above(const struct code_map *map, uint64_t address) {
    size_t low = 0, high = count_of(map);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (ranges_of(map)[middle].code.end <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

static bool overlaps(const struct code_map *map, size_t at, uint64_t end) {
    return at < count_of(map) && ranges_of(map)[at].code.start < end;
}

struct pm_code *code_at(const struct code_map *map, uint64_t address) {
    size_t at = first_above(map, address);
    return overlaps(map, at, address + 1) ? &ranges_of(map)[at].code : NULL;
}

static struct code_map *hold(struct code_map *map) {
    if (map) map->holders++;
    return map;
}

void code_map_release(struct code_map *map) {
    if (!map || --map->holders) return;
    buffer_deinit(&map->ranges);
    free(map);
}

static struct code_range cut_to(struct code_range range, uint64_t start, uint64_t end) {
    if (start > range.code.start) range.code.offset += start - range.code.start, range.code.start = start;
    if (end < range.code.end) range.code.end = end;
    return range;
}

static bool make_own_with_room(struct space *space) {
    struct code_map *old = space->map;
    if (count_of(old) >= PM_MAX_CODE) return false;
    if (!old || old->holders > 1) {
        if (!(space->map = hold(calloc(1, sizeof *old)))) return space->map = old, false;
        if (old) buffer_add(&space->map->ranges, old->ranges.bytes, old->ranges.size);
        code_map_release(old);
    }
    return buffer_reserve(&space->map->ranges, 2 * sizeof(struct code_range)) && !space->map->ranges.failed;
}

// Puts `new`, which may be NULL, in the place of whatever is between the addresses.
static void replace(struct space *space, uint64_t start, uint64_t end, const struct code_range *new) {
    size_t first = first_above(space->map, start), last = first, count = 0;
    while (overlaps(space->map, last, end)) last++;
    if (start >= end || (first == last && !new)) return;
    if (!make_own_with_room(space)) {
        code_map_release(space->map);
        space->map = NULL;
        space->whole_ns = 0;
        space->born_ns = space->changed_ns;  // nothing older can make it whole
        return;
    }
    struct code_range *ranges = ranges_of(space->map), parts[3];
    if (first < last && ranges[first].code.start < start) parts[count++] = cut_to(ranges[first], 0, start);
    if (new) parts[count++] = *new;
    if (first < last && ranges[last - 1].code.end > end) parts[count++] = cut_to(ranges[last - 1], end, UINT64_MAX);
    size_t after = count_of(space->map) - last;
    memmove(ranges + first + count, ranges + last, after * sizeof *ranges);
    memcpy(ranges + first, parts, count * sizeof *ranges);
    space->map->ranges.size = (first + count + after) * sizeof *ranges;
}

static void put(struct space *space, struct code_range range) {
    replace(space, range.code.start, range.code.end, &range);
}

static struct mm_user **place_of(struct code_maps *maps, uint32_t pid) {
    struct mm_user **place = &maps->mm_users[pid % CHAINS];
    while (*place && (*place)->pid != pid) place = &(*place)->next;
    return place;
}

static struct mm_user *tenant_of(struct code_maps *maps, uint32_t pid) {
    return maps->mm_users ? *place_of(maps, pid) : NULL;
}

static void leave(struct space *space) {
    if (--space->tenant_count) return;
    code_map_release(space->map);
    free(space);
}

static void evict(struct mm_user **place) {
    struct mm_user *mm_user = *place;
    *place = mm_user->next;
    leave(mm_user->space);
    free(mm_user);
}

// Gives the pid a space of its own, with a share of the other's map.
static struct mm_user *house(struct code_maps *maps, uint32_t pid, struct space like) {
    if (!maps->mm_users && !(maps->mm_users = calloc(CHAINS, sizeof *maps->mm_users))) return NULL;
    hold(like.map);
    struct mm_user **place = place_of(maps, pid), *mm_user = malloc(sizeof *mm_user);
    struct space *space = malloc(sizeof *space);
    if (*place) evict(place);
    if (!mm_user || !space) return free(mm_user), free(space), code_map_release(like.map), NULL;
    *space = like;
    space->tenant_count = 1;
    *mm_user = (struct mm_user){.next = *place, .space = space, .pid = pid};
    return *place = mm_user;
}

static struct mm_user *meet(struct code_maps *maps, uint32_t pid) {
    return tenant_of(maps, pid) ?: house(maps, pid, (struct space){0});
}

// As FileId.of has it.
static uint32_t path_crc(const char *path, size_t size) {
    static const char deleted[] = " (deleted)";
    size_t length = sizeof deleted - 1;
    if (size >= length && !memcmp(path + size - length, deleted, length)) size -= length;
    return (uint32_t)crc32(0, (const Bytef *)path, (uInt)size);
}

static void take_mmap(struct space *space, const struct entry *entry, const char *text, size_t size) {
    const uint64_t *values = entry->values;
    struct pm_code code = {values[0], values[1], values[2], values[3], entry->time_ns, (uint32_t)values[4], PM_UNSOUGHT, 0};
    if (!(code.device >> 20)) code.path_crc = path_crc(text, size);
    if (!code.inode) {
        // A 32-bit process has another vDSO than ours.
        bool is_vdso = size == 6 && !memcmp(text, "[vdso]", size) && code.start > UINT32_MAX;
        if (is_vdso) code = (struct pm_code){.start = code.start, .end = code.end, .inode = PM_VDSO_INODE};
        else code = (struct pm_code){.start = code.start, .end = code.end, .mapped_ns = entry->time_ns, .binary = PM_NO_FILE};
    }
    put(space, (struct code_range){code, entry->time_ns});
}

static void take_move(struct space *space, const struct entry *entry) {
    uint64_t from = entry->values[0], length = entry->values[1], to = entry->values[2], new_length = entry->values[3];
    uint64_t end = from + (length < new_length ? length : new_length);
    size_t at = first_above(space->map, from);
    struct code_map *old = overlaps(space->map, at, end) ? hold(space->map) : NULL;
    if (!(entry->flags & KEEPS_SOURCE)) replace(space, from, from + length, NULL);
    replace(space, to, to + new_length, NULL);
    for (; overlaps(old, at, end); at++) {
        struct code_range range = cut_to(ranges_of(old)[at], from, end);
        range.code.end = range.code.end == end ? to + new_length : range.code.end + to - from;
        range.code.start += to - from;
        range.known_ns = entry->time_ns;
        put(space, range);
    }
    code_map_release(old);
}

void code_maps_take_event(struct code_maps *maps, const struct entry *entry, const char *text, size_t size) {
    uint64_t time_ns = entry->time_ns;
    const uint64_t *values = entry->values;
    struct mm_user *mm_user, *other;
    if (entry->kind == PM_EXEC) {
        house(maps, entry->pid, (struct space){.born_ns = time_ns, .changed_ns = time_ns, .whole_ns = time_ns});
    } else if (entry->kind == PM_FORK && entry->pid != values[0]) {
        other = tenant_of(maps, (uint32_t)values[0]);
        struct space like = other ? *other->space : (struct space){0};
        like.born_ns = like.changed_ns = time_ns;
        house(maps, entry->pid, like);
    } else if (entry->kind == PM_MMAP) {
        // Code that is being patched is not executable for a moment, and may be on a stack all along.
        if (!(entry->flags & PROT_EXEC) || !(mm_user = meet(maps, entry->pid))) return;
        mm_user->space->changed_ns = time_ns;
        take_mmap(mm_user->space, entry, text, size);
    } else if ((mm_user = tenant_of(maps, entry->pid))) {
        if (entry->kind == PM_UNMAPPED) replace(mm_user->space, values[0], values[1], NULL);
        if (entry->kind == PM_MOVED) take_move(mm_user->space, entry);
        if (entry->kind == PM_FORKED && entry->flags & SHARES_SPACE && (other = tenant_of(maps, (uint32_t)values[0]))) {
            mm_user->space->tenant_count++;
            leave(other->space);
            other->space = mm_user->space;
        }
    }
}

struct code_map *code_maps_find(struct code_maps *maps, uint32_t pid) {
    static struct code_map empty = {.holders = 1};  // for the moment after an exec
    struct mm_user *mm_user = meet(maps, pid);
    if (!mm_user) return NULL;
    if (mm_user->space->whole_ns > maps->lossy_until_ns) return mm_user->space->map ?: &empty;
    if (!mm_user->is_listed) buffer_add_u32(&maps->unknown_pids, pid);
    mm_user->is_listed = true;
    return NULL;
}

size_t code_maps_take_unknown_pids(struct code_maps *maps, uint32_t *to, size_t room) {
    size_t count = 0;
    for (; count < room && maps->unknown_pids.size; count++) {
        memcpy(&to[count], maps->unknown_pids.bytes + (maps->unknown_pids.size -= sizeof *to), sizeof *to);
        struct mm_user *mm_user = tenant_of(maps, to[count]);
        if (mm_user) mm_user->is_listed = false;
    }
    return count;
}

// The tracker knows nothing of these.
static bool is_image_in_memory(const struct pm_code *code) { return !code->inode && code->binary != PM_NO_FILE; }

void code_maps_lay(struct code_maps *maps, uint32_t pid, uint64_t time_ns, const struct pm_code *code, size_t count,
                   bool is_whole) {
    struct mm_user *mm_user = is_whole ? meet(maps, pid) : tenant_of(maps, pid);
    if (!mm_user || mm_user->space->born_ns > time_ns) return;
    struct space *space = mm_user->space;
    struct code_map *old = is_whole ? space->map : hold(space->map);
    if (is_whole) space->map = NULL, space->whole_ns = time_ns;
    for (size_t i = 0; i < count; i++) put(space, (struct code_range){code[i], time_ns});
    for (size_t i = 0; i < count_of(old); i++) {
        const struct code_range *range = &ranges_of(old)[i];
        if (range->known_ns > time_ns || (is_whole && is_image_in_memory(&range->code))) put(space, *range);
    }
    code_map_release(old);
}

void code_maps_forget(struct code_maps *maps, uint32_t pid, uint64_t time_ns) {
    struct mm_user *mm_user = tenant_of(maps, pid);
    if (mm_user && (mm_user->space->tenant_count > 1 || mm_user->space->changed_ns <= time_ns)) evict(place_of(maps, pid));
}

void code_maps_deinit(struct code_maps *maps) {
    for (size_t i = 0; maps->mm_users && i < CHAINS; i++)
        while (maps->mm_users[i]) evict(&maps->mm_users[i]);
    free(maps->mm_users);
    buffer_deinit(&maps->unknown_pids);
}
