// Picks out the records that binary capture and the JIT watch must hear of before the tracker does.
// All zeros is an empty set of notices.
#pragma once

#include "drain/api.h"
#include "format/journal.h"
#include "perf/thread_table.h"

#define FAMILIAR_FILES 1024

// A file whose mappings wake nobody. Only the first and the last of them wait to be handed over.
struct familiar_file {
    uint64_t inode, identity;
    uint64_t hand_overs;  // as of its latest mapping
    uint32_t waiting;     // mappings since then, up to 2
    size_t last_at;       // where the second is among the entries
};

struct notices {
    struct journal waiting[PM_CHANNELS];
    uint64_t lost[PM_CHANNELS];
    struct buffer plain;
    bool has_news[PM_CHANNELS];  // the owner resets these
    uint8_t *rounds;             // by pid, as pm_drain_spot was told; NULL until it is
    int spotted;                 // how many have one
    struct familiar_file familiar[FAMILIAR_FILES];
    uint64_t hand_overs;  // of PM_FILES
    struct spot *spots;   // the stretches of code that were noticed lately
};

// As pm_drain_spot.
int notices_spot(struct notices *notices, uint32_t pid, uint8_t round, bool steadily);
// As pm_drain_add_familiar_file and pm_drain_forget_familiar_files.
void notices_add_familiar_file(struct notices *notices, uint64_t inode, uint64_t identity);
void notices_forget_familiar_files(struct notices *notices);
void notices_take_event(struct notices *notices, struct pm_entry entry, const char *text,
                        size_t size);
// Makes a notice of where a sample was, if one is due. Returns whether pm_drain_spot has asked
// about its process.
bool notices_take_sample(struct notices *notices, const struct pm_sample *sample, bool is_of_jvm);
// As pm_drain_take_notices.
size_t notices_hand_over(struct notices *notices, int channel, uint8_t *to, size_t room);
void notices_deinit(struct notices *notices);
