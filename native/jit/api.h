// What Python calls in jit/: the perf-map watcher, which times the growth of perf maps.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PM_FILE_CLOCK_LAG_NS = 12000000 };  // file times come from a clock that moves once a tick

// Between two times, the file perf-NUMBER.map came to have this size. The first time is 0 for one
// that was there already. Files and folders are known by descriptors, which are the watcher's own.
struct pm_size_observation {
    int fd, folder;
    uint32_t number;
    uint64_t size, mtime_ns, since_ns, seen_ns;
    int64_t born_ns;  // by the file's own clock, which lags; INT64_MAX if it is not known
};

struct pm_map_watcher;

// Makes a watcher, which adds to the eventfd `observed_fd` when there are observations to take.
// Each one's interval opens `wake_ns` early, for the part of a wake-up that the scheduler does not
// account for.
struct pm_map_watcher *pm_map_watcher_new(int observed_fd, uint64_t wake_ns);
void pm_map_watcher_free(struct pm_map_watcher *watcher);
// Watch the perf maps that appear in a folder, or one that is there already. Both return the
// descriptor by which it is known.
int pm_map_watcher_add_folder(struct pm_map_watcher *watcher, int fd);
int pm_map_watcher_add_map(struct pm_map_watcher *watcher, int folder, uint32_t number);
void pm_map_watcher_drop(struct pm_map_watcher *watcher, int fd);
// Watches on the calling thread, until the last look.
void pm_map_watcher_run(struct pm_map_watcher *watcher);
// Returns since when the watching thread has been at work, or 0 while it sleeps. It takes no lock.
uint64_t pm_map_watcher_busy_since_ns(const struct pm_map_watcher *watcher);
// Waits for the watching thread to look at every file.
void pm_map_watcher_look(struct pm_map_watcher *watcher, bool is_last);
size_t pm_map_watcher_take(struct pm_map_watcher *watcher, struct pm_size_observation *to,
                           size_t room);
