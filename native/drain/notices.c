#include "drain/notices.h"

#include <errno.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "format/frames.h"

#define FULL (1 << 20)
#define MANY_BIRTHS (64 << 10)  // bytes
#define STEADILY 0x80
#define SPOT_BITS 12
#define STRETCH_BITS 16
#define JVM_STRETCH_BITS 24  // its own code is named with no search
#define SHORTEST_NS (10 * MS)
#define STEADY_NS (50 * MS)
#define LONGEST_NS (60000 * MS)

struct spot {
    uint64_t key, due_ns, wait_ns;
};

int notices_spot(struct notices *notices, uint32_t pid, uint8_t round, bool steadily) {
    if (!notices->spots && !(notices->spots = calloc(1 << SPOT_BITS, sizeof(struct spot))))
        return -ENOMEM;
    if (!notices->rounds && !(notices->rounds = calloc(TID_LIMIT, 1)))
        return -ENOMEM;
    if (pid >= TID_LIMIT)
        return 0;
    notices->spotted += (round != 0) - (notices->rounds[pid] != 0);
    // It may have forked already.
    notices->has_news[PM_GENERATED] |=
        round && !notices->rounds[pid] && notices->waiting[PM_GENERATED].block.count;
    notices->rounds[pid] = round && steadily ? round | STEADILY : round;
    return 0;
}

static uint8_t round_of(const struct notices *notices, uint64_t pid) {
    return notices->rounds && pid < TID_LIMIT ? notices->rounds[pid] : 0;
}

// Adds a notice that can wait for the next to be handed over. Returns whether there was room.
static bool add_quietly(struct notices *notices, int channel, struct pm_entry entry,
                        const char *text, size_t size) {
    // Forks and execs say whose names are whose, so they may use room that the rest may not.
    size_t room = entry.kind == PM_FORK || entry.kind == PM_EXEC ? 8 * FULL : FULL;
    bool has_room = journal_size(&notices->waiting[channel]) < room;
    if (has_room)
        journal_add(&notices->waiting[channel], entry, text, size);
    else
        notices->lost[channel] += entry.kind != PM_SEEN;
    return has_room;
}

static void add(struct notices *notices, int channel, struct pm_entry entry, const char *text,
                size_t size) {
    add_quietly(notices, channel, entry, text, size);
    notices->has_news[channel] = true;
}

static struct familiar_file *place_of(struct notices *notices, uint64_t inode) {
    return &notices->familiar[(fibonacci_hash(inode) >> 32) % FAMILIAR_FILES];
}

void notices_add_familiar_file(struct notices *notices, uint64_t inode, uint64_t identity) {
    struct familiar_file *file = place_of(notices, inode);
    if (file->inode != inode || file->identity != identity)
        *file = (struct familiar_file){.inode = inode, .identity = identity};
}

void notices_forget_familiar_files(struct notices *notices) {
    memset(notices->familiar, 0, sizeof notices->familiar);
}

static void add_file(struct notices *notices, struct pm_entry entry, const char *text,
                     size_t size) {
    struct journal *waiting = &notices->waiting[PM_FILES];
    struct familiar_file *file = place_of(notices, entry.values[PM_MMAP_INODE]);
    if (file->inode != entry.values[PM_MMAP_INODE] ||
        file->identity != entry.values[PM_MMAP_IDENTITY] || (entry.flags & PM_MMAP_SHARED)) {
        add(notices, PM_FILES, entry, text, size);
        return;
    }
    if (file->hand_overs != notices->hand_overs)
        file->waiting = 0;
    file->hand_overs = notices->hand_overs;
    if (file->waiting == 2 && !waiting->entries.failed) {
        entry.text = intern(&waiting->texts, text, size);
        memcpy(waiting->entries.bytes + file->last_at, &entry, sizeof entry);
    } else {
        file->last_at = waiting->entries.size;
        file->waiting += add_quietly(notices, PM_FILES, entry, text, size);
    }
}

// The JIT watch need not hurry for a process that has no generated code, nor its parent.
static void add_birth(struct notices *notices, struct pm_entry entry, const char *text,
                      size_t size) {
    add_quietly(notices, PM_GENERATED, entry, text, size);
    notices->has_news[PM_GENERATED] |= round_of(notices, entry.pid) ||
                                       round_of(notices, entry.values[PM_PARENT_PID]) ||
                                       journal_size(&notices->waiting[PM_GENERATED]) >= MANY_BIRTHS;
    if (entry.kind == PM_FORK && journal_size(&notices->waiting[PM_FILES]) < FULL / 2)
        add_quietly(notices, PM_FILES, entry, text, size);
}

// One mapping that comes and goes in a loop need wait only once.
static bool is_waiting(const struct journal *journal, const struct pm_entry *entry) {
    if (journal->entries.size < sizeof *entry)
        return false;
    const struct pm_entry *last =
        (const struct pm_entry *)(journal->entries.bytes + journal->entries.size) - 1;
    return last->kind == PM_MMAP && last->pid == entry->pid &&
           !memcmp(last->values, entry->values, sizeof last->values);
}

void notices_take_event(struct notices *notices, struct pm_entry entry, const char *text,
                        size_t size) {
    if (entry.kind == PM_MMAP && (entry.flags & PROT_EXEC)) {
        // [vdso] and [uprobes]
        bool is_the_kernels = size >= 2 && (!memcmp(text, "[v", 2) || !memcmp(text, "[u", 2));
        if (entry.values[PM_MMAP_INODE])
            add_file(notices, entry, text, size);
        else if (!is_the_kernels && !is_waiting(&notices->waiting[PM_GENERATED], &entry))
            add(notices, PM_GENERATED, entry, text, size);
    } else if (entry.kind == PM_EXEC ||
               (entry.kind == PM_FORK && entry.pid != entry.values[PM_PARENT_PID])) {
        add_birth(notices, entry, text, size);
    }
}

bool notices_take_sample(struct notices *notices, const struct pm_sample *sample, bool is_of_jvm) {
    uint8_t round = round_of(notices, sample->pid);
    if (!round)
        return false;
    uint64_t address = user_ip_of(sample);
    if (!address)
        return true;
    uint64_t stretch = address >> (is_of_jvm ? JVM_STRETCH_BITS : STRETCH_BITS);
    uint64_t key = fibonacci_hash(stretch ^ (uint64_t)sample->pid << 34 ^ (uint64_t)round << 56);
    struct spot *spot = &notices->spots[key >> (64 - SPOT_BITS)];
    if (spot->key == key && sample->time_ns < spot->due_ns)
        return true;
    uint64_t longest_ns = round & STEADILY ? STEADY_NS : LONGEST_NS;
    spot->wait_ns = spot->key == key ? 2 * spot->wait_ns : SHORTEST_NS;
    if (spot->wait_ns > longest_ns)
        spot->wait_ns = longest_ns;
    spot->key = key;
    spot->due_ns = sample->time_ns + spot->wait_ns;
    struct pm_entry seen = {
        .kind = PM_SEEN,
        .pid = sample->pid,
        .tid = sample->tid,
        .time_ns = sample->time_ns,
        .values = {[PM_SEEN_ADDRESS] = address},
    };
    add(notices, PM_GENERATED, seen, NULL, 0);
    return true;
}

size_t notices_hand_over(struct notices *notices, int channel, uint8_t *to, size_t room) {
    struct journal *waiting = &notices->waiting[channel];
    uint32_t count = waiting->block.count;
    if (!count)
        return 0;
    size_t size = journal_size(waiting);
    if (size > room)
        return size;
    journal_finish(waiting, &notices->plain);
    notices->hand_overs += channel == PM_FILES;
    if (notices->plain.failed) {
        notices->lost[channel] += count;
        return 0;
    }
    memcpy(to, notices->plain.bytes, size);
    return size;
}

void notices_deinit(struct notices *notices) {
    for (int channel = 0; channel < PM_CHANNELS; channel++)
        journal_deinit(&notices->waiting[channel]);
    buffer_deinit(&notices->plain);
    free(notices->rounds);
    free(notices->spots);
}
