// What Python calls in waits/, and the types that it exchanges. drain/api.h has the other calls.
#pragma once

#include "runtimes/api.h"
#include "waits/messages.h"

// The kernel's code that is no part of what a thread waits for. All zeros leaves every frame in.
struct pm_scheduler {
    uint64_t text_start, text_end;      // the scheduler, and the functions that only call it
    uint64_t waking_start, waking_end;  // try_to_wake_up
    uint64_t locks[3][2];  // the start and end of each function in which its own locks sleep
};

struct pm_wait_counts {
    uint64_t waits, lost;
    uint64_t threshold_ns;  // the highest in this segment
};

// ---- Reading the stacks of threads that a scan has found waiting (scan.c) ----

struct pm_scan;

// Makes a reader, for one thread.
struct pm_scan *pm_scan_new(int places_fd);
void pm_scan_free(struct pm_scan *scan);
// Turns to a process's /proc/PID/mem and pagemap, which may be -1, and its interpreter, which may
// be NULL. What is read is remembered, so its threads must have been listed before this call.
// It copies up to `stack_bytes` of each stack.
void pm_scan_enter(struct pm_scan *scan, int memory_fd, int pagemap_fd, uint32_t stack_bytes,
                   const struct pm_interpreter *python);
