#include "unwind/code_maps.h"

#include <sys/mman.h>
#include <zlib.h>

#define CHAINS 4096

// An address space, which vfork and CLONE_VM let several processes use.
struct space {
    uint32_t user_count;
    uint64_t born_ns, changed_ns;
    uint64_t whole_ns;     // when it was last known to lack nothing; 0 if it never was
    struct code_map *map;  // NULL while it is empty
};

// A process, and the space that it is bound to.
struct mm_user {
    struct mm_user *next;
    struct space *space;
    uint32_t pid;
    bool is_listed;  // in `unknown_pids`
};

static struct code_range *ranges_of(const struct code_map *map) {
    return (struct code_range *)map->ranges.bytes;
}

static size_t count_of(const struct code_map *map) {
    return map ? map->ranges.size / sizeof(struct code_range) : 0;
}

// The index of the first range that ends above the address.
static size_t first_above(const struct code_map *map, uint64_t address) {
    size_t low = 0;
    size_t high = count_of(map);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (ranges_of(map)[middle].code.end <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool overlaps(const struct code_map *map, size_t at, uint64_t end) {
    return at < count_of(map) && ranges_of(map)[at].code.start < end;
}

struct pm_code *code_within(const struct code_map *map, uint64_t start, uint64_t end) {
    size_t at = first_above(map, start);
    return overlaps(map, at, end) ? &ranges_of(map)[at].code : NULL;
}

struct pm_code *code_at(const struct code_map *map, uint64_t address) {
    return code_within(map, address, address + 1);
}

static struct code_map *hold(struct code_map *map) {
    if (map)
        map->holders++;
    return map;
}

void code_map_release(struct code_map *map) {
    if (!map || --map->holders)
        return;
    buffer_deinit(&map->ranges);
    free(map);
}

static struct code_range cut_to(struct code_range range, uint64_t start, uint64_t end) {
    if (start > range.code.start) {
        range.code.offset += start - range.code.start;
        range.code.start = start;
    }
    if (end < range.code.end)
        range.code.end = end;
    return range;
}

static bool make_own_with_room(struct space *space) {
    struct code_map *old = space->map;
    if (count_of(old) >= PM_MAX_CODE)
        return false;
    if (!old || old->holders > 1) {
        struct code_map *own = hold(calloc(1, sizeof *own));
        if (!own)
            return false;
        space->map = own;
        if (old)
            buffer_add(&space->map->ranges, old->ranges.bytes, old->ranges.size);
        code_map_release(old);
    }
    return buffer_reserve(&space->map->ranges, 2 * sizeof(struct code_range)) &&
           !space->map->ranges.failed;
}

// Puts `new`, which may be NULL, in the place of whatever is between the addresses.
static void replace(struct space *space, uint64_t start, uint64_t end,
                    const struct code_range *new) {
    size_t first = first_above(space->map, start), last = first, count = 0;
    while (overlaps(space->map, last, end))
        last++;
    if (start >= end || (first == last && !new))
        return;
    if (!make_own_with_room(space)) {
        code_map_release(space->map);
        space->map = NULL;
        space->whole_ns = 0;
        space->born_ns = space->changed_ns;  // nothing older can make it whole
        return;
    }
    struct code_range *ranges = ranges_of(space->map);
    struct code_range parts[3];
    if (first < last && ranges[first].code.start < start)
        parts[count++] = cut_to(ranges[first], 0, start);
    if (new)
        parts[count++] = *new;
    if (first < last && ranges[last - 1].code.end > end)
        parts[count++] = cut_to(ranges[last - 1], end, UINT64_MAX);
    size_t after = count_of(space->map) - last;
    memmove(ranges + first + count, ranges + last, after * sizeof *ranges);
    memcpy(ranges + first, parts, count * sizeof *ranges);
    space->map->ranges.size = (first + count + after) * sizeof *ranges;
}

static void put(struct space *space, struct code_range range) {
    replace(space, range.code.start, range.code.end, &range);
}

static struct mm_user **link_to(struct code_maps *maps, uint32_t pid) {
    struct mm_user **link = &maps->mm_users[pid % CHAINS];
    while (*link && (*link)->pid != pid)
        link = &(*link)->next;
    return link;
}

static struct mm_user *find_user(struct code_maps *maps, uint32_t pid) {
    return maps->mm_users ? *link_to(maps, pid) : NULL;
}

static void release_space(struct space *space) {
    if (--space->user_count)
        return;
    code_map_release(space->map);
    free(space);
}

static void unbind(struct mm_user **link) {
    struct mm_user *mm_user = *link;
    *link = mm_user->next;
    release_space(mm_user->space);
    free(mm_user);
}

// Gives the pid a space of its own, with a share of the other's map.
static struct mm_user *bind_new_space(struct code_maps *maps, uint32_t pid, struct space like) {
    if (!maps->mm_users && !(maps->mm_users = calloc(CHAINS, sizeof *maps->mm_users)))
        return NULL;
    hold(like.map);
    struct mm_user **link = link_to(maps, pid);
    struct mm_user *mm_user = malloc(sizeof *mm_user);
    struct space *space = malloc(sizeof *space);
    if (*link)
        unbind(link);
    if (!mm_user || !space) {
        free(mm_user);
        free(space);
        code_map_release(like.map);
        return NULL;
    }
    *space = like;
    space->user_count = 1;
    *mm_user = (struct mm_user){.next = *link, .space = space, .pid = pid};
    *link = mm_user;
    return mm_user;
}

static struct mm_user *find_or_add_user(struct code_maps *maps, uint32_t pid) {
    return find_user(maps, pid) ?: bind_new_space(maps, pid, (struct space){0});
}

// Hashes a path as FileId.of does.
static uint32_t path_crc(const char *path, size_t size) {
    static const char deleted[] = " (deleted)";
    size_t length = sizeof deleted - 1;
    if (size >= length && !memcmp(path + size - length, deleted, length))
        size -= length;
    return (uint32_t)crc32(0, (const Bytef *)path, (uInt)size);
}

static void take_mmap(struct space *space, const struct pm_entry *entry, const char *text,
                      size_t size) {
    const uint64_t *values = entry->values;
    struct pm_code code = {.start = values[PM_START], .end = values[PM_END]};
    // A 32-bit process has another vDSO than ours.
    bool is_vdso = size == 6 && !memcmp(text, "[vdso]", size) && code.start > UINT32_MAX;
    if (values[PM_MMAP_INODE]) {
        code.offset = values[PM_MMAP_OFFSET];
        code.inode = values[PM_MMAP_INODE];
        code.device = (uint32_t)values[PM_MMAP_IDENTITY];
        code.mapped_ns = entry->time_ns;
        code.binary = PM_UNSOUGHT;
        if (!(code.device >> 20))
            code.path_crc = path_crc(text, size);
    } else if (is_vdso) {
        code.inode = PM_VDSO_INODE;
    } else {
        code.mapped_ns = entry->time_ns;
        code.binary = PM_NO_FILE;
    }
    put(space, (struct code_range){code, entry->time_ns});
}

static void take_move(struct space *space, const struct pm_entry *entry) {
    uint64_t from = entry->values[PM_MOVED_FROM];
    uint64_t length = entry->values[PM_MOVED_LENGTH];
    uint64_t to = entry->values[PM_MOVED_TO];
    uint64_t new_length = entry->values[PM_MOVED_NEW_LENGTH];
    uint64_t end = from + (length < new_length ? length : new_length);
    size_t at = first_above(space->map, from);
    struct code_map *old = overlaps(space->map, at, end) ? hold(space->map) : NULL;
    if (!(entry->flags & PM_MOVED_KEEPS_SOURCE))
        replace(space, from, from + length, NULL);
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

static void take_fork(struct code_maps *maps, const struct pm_entry *entry) {
    uint32_t parent_pid = (uint32_t)entry->values[PM_PARENT_PID];
    if (entry->pid == parent_pid)
        return;  // a new thread
    const struct mm_user *parent = find_user(maps, parent_pid);
    struct space like = parent ? *parent->space : (struct space){0};
    like.born_ns = like.changed_ns = entry->time_ns;
    bind_new_space(maps, entry->pid, like);
}

// Rebinds a child to its parent's space, once the probe has said that they share one.
static void share_space(struct code_maps *maps, struct mm_user *parent, uint32_t child_pid) {
    struct mm_user *child = find_user(maps, child_pid);
    if (!child)
        return;
    parent->space->user_count++;
    release_space(child->space);
    child->space = parent->space;
}

void code_maps_take_event(struct code_maps *maps, const struct pm_entry *entry, const char *text,
                          size_t size) {
    uint64_t time_ns = entry->time_ns;
    const uint64_t *values = entry->values;
    struct mm_user *mm_user;
    switch (entry->kind) {
    case PM_EXEC:
        bind_new_space(
            maps, entry->pid,
            (struct space){.born_ns = time_ns, .changed_ns = time_ns, .whole_ns = time_ns});
        break;
    case PM_FORK:
        take_fork(maps, entry);
        break;
    case PM_MMAP:
        // Code that is being patched is not executable for a moment, and may be on a stack all
        // along.
        mm_user = entry->flags & PROT_EXEC ? find_or_add_user(maps, entry->pid) : NULL;
        if (!mm_user)
            break;
        mm_user->space->changed_ns = time_ns;
        take_mmap(mm_user->space, entry, text, size);
        break;
    case PM_UNMAPPED:
        mm_user = find_user(maps, entry->pid);
        if (mm_user)
            replace(mm_user->space, values[PM_START], values[PM_END], NULL);
        break;
    case PM_MOVED:
        mm_user = find_user(maps, entry->pid);
        if (mm_user)
            take_move(mm_user->space, entry);
        break;
    case PM_FORKED:
        mm_user = find_user(maps, entry->pid);
        if (mm_user && entry->flags & PM_FORKED_SHARES_MM)
            share_space(maps, mm_user, (uint32_t)values[PM_FORKED_PID]);
        break;
    }
}

struct code_map *code_maps_find(struct code_maps *maps, uint32_t pid) {
    static struct code_map empty = {.holders = 1};  // for the moment after an exec
    struct mm_user *mm_user = find_or_add_user(maps, pid);
    if (!mm_user)
        return NULL;
    if (mm_user->space->whole_ns > maps->lossy_until_ns)
        return mm_user->space->map ?: &empty;
    if (!mm_user->is_listed)
        buffer_add_u32(&maps->unknown_pids, pid);
    mm_user->is_listed = true;
    return NULL;
}

const struct code_map *code_maps_so_far(struct code_maps *maps, uint32_t pid) {
    const struct mm_user *mm_user = find_user(maps, pid);
    return mm_user ? mm_user->space->map : NULL;
}

size_t code_maps_take_unknown_pids(struct code_maps *maps, uint32_t *to, size_t room) {
    size_t count = 0;
    for (; count < room && maps->unknown_pids.size; count++) {
        maps->unknown_pids.size -= sizeof *to;
        memcpy(&to[count], maps->unknown_pids.bytes + maps->unknown_pids.size, sizeof *to);
        struct mm_user *mm_user = find_user(maps, to[count]);
        if (mm_user)
            mm_user->is_listed = false;
    }
    return count;
}

// Whether it is an ELF image that was found in memory, of which the tracker knows nothing.
static bool is_image_in_memory(const struct pm_code *code) {
    return !code->inode && code->binary != PM_NO_FILE;
}

void code_maps_lay(struct code_maps *maps, uint32_t pid, uint64_t time_ns,
                   const struct pm_code *code, size_t count, bool is_whole) {
    struct mm_user *mm_user = is_whole ? find_or_add_user(maps, pid) : find_user(maps, pid);
    if (!mm_user || mm_user->space->born_ns > time_ns)
        return;
    struct space *space = mm_user->space;
    struct code_map *old = is_whole ? space->map : hold(space->map);
    if (is_whole) {
        space->map = NULL;
        space->whole_ns = time_ns;
    }
    for (size_t i = 0; i < count; i++)
        put(space, (struct code_range){code[i], time_ns});
    for (size_t i = 0; i < count_of(old); i++) {
        const struct code_range *range = &ranges_of(old)[i];
        if (range->known_ns > time_ns || (is_whole && is_image_in_memory(&range->code)))
            put(space, *range);
    }
    code_map_release(old);
    if (space->map)
        buffer_trim(&space->map->ranges);
}

void code_maps_forget(struct code_maps *maps, uint32_t pid, uint64_t time_ns) {
    struct mm_user *mm_user = find_user(maps, pid);
    if (mm_user && (mm_user->space->user_count > 1 || mm_user->space->changed_ns <= time_ns))
        unbind(link_to(maps, pid));
}

void code_maps_deinit(struct code_maps *maps) {
    for (size_t i = 0; maps->mm_users && i < CHAINS; i++)
        while (maps->mm_users[i])
            unbind(&maps->mm_users[i]);
    free(maps->mm_users);
    buffer_deinit(&maps->unknown_pids);
}
