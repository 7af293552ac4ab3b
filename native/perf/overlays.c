#include "perf/overlays.h"

#include <limits.h>

#include "base/clock.h"

// A thread may be followed by the probe before its map events are open.
#define LONGEST_WAIT_NS (10000 * MS)
#define DELETED " (deleted)"

struct report {
    struct pm_entry entry;  // its kind is 0 once it has been used
    size_t path_size;
    char path[PATH_MAX];
};

// Turns "c\0b\0a\0" into "/a/b/c".
static size_t join_names(char *path, const char *names, size_t size) {
    for (size_t at = 0, length; at < size; at += length + 1) {
        if ((length = strnlen(names + at, size - at)) == size - at)
            return 0;
        char *place = path + size - at - length - 1;
        *place = '/';
        memcpy(place + 1, names + at, length);
    }
    return size;
}

static struct report *report_of(const struct overlays *overlays, uint32_t tid) {
    struct report *reports = (struct report *)overlays->waiting.bytes;
    for (size_t i = 0; i < overlays->waiting.size / sizeof *reports; i++)
        if (reports[i].entry.kind && reports[i].entry.tid == tid)
            return &reports[i];
    return NULL;
}

static struct report *free_slot(struct overlays *overlays, uint64_t time_ns) {
    struct report *reports = (struct report *)overlays->waiting.bytes;
    size_t count = overlays->waiting.size / sizeof *reports;
    for (size_t i = 0; i < count; i++)
        if (!reports[i].entry.kind || reports[i].entry.time_ns + LONGEST_WAIT_NS < time_ns)
            return &reports[i];
    if (!buffer_reserve(&overlays->waiting, sizeof *reports))
        return NULL;
    overlays->waiting.size += sizeof *reports;
    return (struct report *)overlays->waiting.bytes + count;
}

void overlays_expect(struct overlays *overlays, const struct map_event *event) {
    struct report *report =
        report_of(overlays, event->entry.tid) ?: free_slot(overlays, event->entry.time_ns);
    if (!report)
        return;
    report->entry = event->entry;
    bool fits = event->text_size + strlen(DELETED) <= sizeof report->path;
    report->path_size = fits ? join_names(report->path, event->text, event->text_size) : 0;
    if (report->path_size && event->entry.flags & PM_OVERLAID_DELETED) {
        memcpy(report->path + report->path_size, DELETED, strlen(DELETED));
        report->path_size += strlen(DELETED);
    }
}

void overlays_correct(struct overlays *overlays, struct map_event *event) {
    struct report *report = report_of(overlays, event->entry.tid);
    if (!report)
        return;
    report->entry.kind = 0;
    if (report->entry.values[PM_START] != event->entry.values[PM_START])
        return;  // its own MMAP2 was lost
    event->entry.values[PM_MMAP_INODE] = report->entry.values[PM_MMAP_INODE];
    event->entry.values[PM_MMAP_IDENTITY] = report->entry.values[PM_MMAP_IDENTITY];
    if (report->path_size) {
        event->text = report->path;
        event->text_size = report->path_size;
    }
}
