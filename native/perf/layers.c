// Finds the file that lies beneath one on an overlay, as MMAP2 would tell of it.
//
// stat cannot, since it keeps a file's first inode number after the file is copied up. So this maps
// a page of the file, and reads the record of that.
#include <errno.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "perf/api.h"
#include "perf/parse.h"
#include "perf/ring.h"

#define RING_BYTES 8192  // for one record with the longest path

bool pm_is_on_overlay(int fd) {
    struct statfs found;
    return !fstatfs(fd, &found) && found.f_type == OVERLAYFS_SUPER_MAGIC;
}

static int map_and_listen(int fd, struct ring *ring, uint64_t *inode, uint64_t *identity) {
    void *page = mmap(NULL, 1, PROT_READ, MAP_PRIVATE, fd, 0);
    if (page == MAP_FAILED)
        return -errno;
    munmap(page, 1);
    ring_refresh(ring);
    const struct perf_event_header *record = (const void *)ring->data;
    struct map_event event;
    if (!ring->head || !parse_map_event(record, 0, &event) || event.entry.kind != PM_MMAP)
        return -ENODATA;
    *inode = event.entry.values[PM_MMAP_INODE];
    *identity = event.entry.values[PM_MMAP_IDENTITY];
    return 0;
}

int pm_identify_by_mapping(int fd, uint64_t *inode, uint64_t *identity) {
    struct pm_event own = {.role = PM_ROLE_MAPS, .exclude_kernel = true, .disabled = true};
    int event_fd = pm_event_open(&own, 0, -1, false, -1);
    if (event_fd < 0)
        return event_fd;
    size_t page = (size_t)getpagesize();
    struct ring ring;
    int error =
        ring_init(&ring, event_fd, page > RING_BYTES ? page : RING_BYTES, 0, PM_RING_OF_MAP_EVENTS);
    if (!error) {
        // Enabled any sooner, it would tell first of the ring's own mapping.
        error = pm_event_enable(event_fd, true) ?: map_and_listen(fd, &ring, inode, identity);
        ring_deinit(&ring);
    }
    close(event_fd);
    return error;
}
