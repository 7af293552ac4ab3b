// Where each process has code, as of the record that the drain has reached. All zeros is an empty
// set.
//
// Only code can be on a stack, and the kernel reports all of it, so an unmap that goes unreported
// does no harm. What the events cannot show, a process's past and what was lost, comes from the
// tracker.
#pragma once

#include "base/buffer.h"
#include "records.h"
#include "unwind/api.h"

struct code_range {
    struct pm_code code;
    uint64_t known_ns;  // when it was reported
};

// One address space's code. Forks and waiting samples share it, so it is copied before it changes.
struct code_map {
    uint32_t holders;
    struct buffer ranges;  // sorted
};

struct code_maps {
    struct mm_user **mm_users;  // chains, by pid
    uint64_t lossy_until_ns;
    struct buffer unknown_pids;  // the pids that were sampled while their maps were not known
};

void code_maps_take_event(struct code_maps *maps, const struct pm_entry *entry, const char *text,
                          size_t size);
// Returns a process's map. If that is not known, it lists the pid as unknown and returns NULL.
struct code_map *code_maps_find(struct code_maps *maps, uint32_t pid);
// Returns as much as is known of it, which may be NULL.
const struct code_map *code_maps_so_far(struct code_maps *maps, uint32_t pid);
size_t code_maps_take_unknown_pids(struct code_maps *maps, uint32_t *to, size_t room);
// As pm_drain_lay_code and pm_drain_forget_code.
void code_maps_lay(struct code_maps *maps, uint32_t pid, uint64_t time_ns,
                   const struct pm_code *code, size_t count, bool is_whole);
void code_maps_forget(struct code_maps *maps, uint32_t pid, uint64_t time_ns);
void code_maps_deinit(struct code_maps *maps);

struct pm_code *code_at(const struct code_map *map, uint64_t address);
// Returns the first code that overlaps the addresses, or NULL.
struct pm_code *code_within(const struct code_map *map, uint64_t start, uint64_t end);
void code_map_release(struct code_map *map);
