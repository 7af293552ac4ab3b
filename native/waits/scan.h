// Reads the stacks of a thread that a scan has found waiting, from outside it.
#pragma once

#include "runtimes/resting.h"
#include "unwind/walk.h"
#include "waits/api.h"

enum { CHAIN_DEPTH = 127, LARGEST_COPY = 131072 };

struct pm_scan {
    int places_fd;
    uint32_t stack_bytes;
    bool has_python;
    struct pm_interpreter python;
    struct resting_reader *reader;

    // Of the latest thread.
    struct user_state state;
    uint64_t chain[1 + CHAIN_DEPTH];  // its pc, and the return addresses by frame pointers
    uint32_t chain_size;
    struct buffer messages;  // as resting_read_python leaves them
    uint8_t stack[LARGEST_COPY];

    struct other_memory memory;
};

// Reads a thread's stacks. It may wait for the process's mmap lock.
void scan_read(struct pm_scan *scan, const struct pm_resting *resting);
// Gives what BPF now knows of the thread. Returns false if it has run since it was listed.
bool scan_confirm(const struct pm_scan *scan, const struct pm_resting *resting,
                  struct pm_waiter *waiter);
