// Picks out what cannot wait for the tracker. All zeros is an empty set of notices.
#pragma once

#include "journal.h"

#define TID_LIMIT (1u << 22)  // the kernel's PID_MAX_LIMIT

struct notices {
    struct journal waiting[PM_CHANNELS];
    uint64_t lost[PM_CHANNELS];
    bool has_news[PM_CHANNELS];  // the owner resets these
    uint8_t *rounds;             // by pid, as pm_drain_spot was told; NULL until it is
    int spotted;                 // how many have one
    struct spot *spots;          // the stretches of code that were noticed lately
};

int notices_spot(struct notices *notices, uint32_t pid, uint8_t round, bool steadily);
void notices_take_event(struct notices *notices, struct entry entry, const char *text, size_t size);
// Returns whether its process is being spotted.
bool notices_take_sample(struct notices *notices, const struct pm_sample *sample);
void notices_deinit(struct notices *notices);
