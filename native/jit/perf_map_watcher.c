// Times the growth of perf maps, which have no clock of their own. It never reads them.
//
// inotify gives no times, but a thread that sleeps on it is woken by the write itself, and the
// scheduler's accounts say how long ago that was. This runs without the GIL, so that nothing but
// the scheduler comes between.
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/threads.h"
#include "jit/api.h"

#define MAX_WATCHES 4096
#define MAX_OBSERVATIONS 65536
// Each wake-up costs the writer too. After a burst of them, writes are left to gather.
#define LOOK_NS (2 * MS)
#define BURST_NS (100 * LOOK_NS)

struct watch {
    int wd;  // negative if inotify would not take it
    bool is_due;
    bool has_missed_a_look;
    dev_t device;
    ino_t inode;
    uint64_t looked_ns;
    struct pm_size_observation latest;  // a folder's has only `fd`, and -1 for `folder`
};

struct pm_map_watcher {
    struct heartbeat heartbeat;

    pthread_mutex_t lock;  // guards all below
    pthread_cond_t has_looked;
    int inotify_fd, ask_fd, observed_fd;
    struct watch *watches;
    size_t count;
    struct buffer observations;
    uint64_t wake_ns;
    uint64_t quiet_ns;  // every event from before this has been dealt with
    uint64_t asked, answered;
    bool is_stopping;
};

struct pm_map_watcher *pm_map_watcher_new(int observed_fd, uint64_t wake_ns) {
    struct pm_map_watcher *watcher = malloc(sizeof *watcher);
    if (!watcher)
        return NULL;
    *watcher = (struct pm_map_watcher){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_looked = PTHREAD_COND_INITIALIZER,
        .inotify_fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK),  // may fail; asking still looks
        .ask_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .observed_fd = observed_fd,
        .wake_ns = wake_ns,
        .quiet_ns = now_ns(),
        .watches = calloc(MAX_WATCHES, sizeof(struct watch)),
    };
    if (watcher->ask_fd >= 0 && watcher->watches)
        return watcher;
    pm_map_watcher_free(watcher);
    return NULL;
}

void pm_map_watcher_free(struct pm_map_watcher *watcher) {
    for (size_t i = 0; i < watcher->count; i++)
        close(watcher->watches[i].latest.fd);
    if (watcher->inotify_fd >= 0)
        close(watcher->inotify_fd);
    if (watcher->ask_fd >= 0)
        close(watcher->ask_fd);
    free(watcher->watches);
    buffer_deinit(&watcher->observations);
    free(watcher);
}

static int64_t monotonic(uint64_t wall_ns) {
    return (int64_t)(wall_ns - clock_ns(CLOCK_REALTIME) + now_ns());
}

static int64_t birth_of(int fd) {
    struct statx found;
    if (statx(fd, "", AT_EMPTY_PATH, STATX_BTIME, &found) || !(found.stx_mask & STATX_BTIME))
        return INT64_MAX;
    return monotonic(ns_of((struct timespec){found.stx_btime.tv_sec, found.stx_btime.tv_nsec}));
}

static void look_at(struct pm_map_watcher *watcher, struct watch *watch, uint64_t since_ns) {
    struct pm_size_observation *observation = &watch->latest;
    uint64_t last_ns = watch->looked_ns;
    uint64_t before_ns = now_ns();
    bool is_due = watch->is_due;
    struct stat found;
    watch->is_due = false;
    if (watcher->observations.size >= MAX_OBSERVATIONS * sizeof *observation ||
        fstat(observation->fd, &found)) {
        watch->has_missed_a_look = true;
        return;
    }
    uint64_t seen_ns = now_ns();
    uint64_t mtime_ns = ns_of(found.st_mtim);
    watch->looked_ns = before_ns - watcher->wake_ns;
    if (!is_due && observation->size == (uint64_t)found.st_size &&
        observation->mtime_ns == mtime_ns)
        return;
    // The file's own time bounds a write that we were slow to see.
    int64_t latest_ns = monotonic(mtime_ns + PM_FILE_CLOCK_LAG_NS);
    if (latest_ns < 1)
        latest_ns = 1;
    bool is_timed = watch->wd >= 0 && !watch->has_missed_a_look && (uint64_t)latest_ns > since_ns;
    observation->since_ns = is_timed && last_ns ? since_ns : last_ns;
    bool is_tighter = (uint64_t)latest_ns > observation->since_ns && (uint64_t)latest_ns < seen_ns;
    observation->seen_ns = is_tighter ? (uint64_t)latest_ns : seen_ns;
    observation->size = (uint64_t)found.st_size;
    observation->mtime_ns = mtime_ns;
    watch->has_missed_a_look = false;
    buffer_add(&watcher->observations, observation, sizeof *observation);
}

// Takes `fd`, and returns the descriptor by which the file is known, which may be an earlier one.
static int add_watch(struct pm_map_watcher *watcher, int fd, int folder, uint32_t number,
                     uint64_t since_ns) {
    struct stat found;
    if (fd < 0)
        return -errno;
    int result = fd;
    if (fstat(fd, &found))
        result = -errno;
    else if (watcher->count == MAX_WATCHES)
        result = -ENOSPC;
    for (size_t i = 0; result == fd && i < watcher->count; i++) {
        const struct watch *known = &watcher->watches[i];
        if (known->inode == found.st_ino && known->device == found.st_dev)
            result = (known->latest.folder < 0) == (folder < 0) ? known->latest.fd : -EISDIR;
    }
    if (result != fd) {
        close(fd);
        return result;
    }
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    uint32_t events = folder < 0 ? IN_CREATE | IN_MOVED_TO : IN_MODIFY;
    struct watch *watch = &watcher->watches[watcher->count++];
    *watch = (struct watch){
        .wd = folder < 0 || S_ISREG(found.st_mode)
                  ? inotify_add_watch(watcher->inotify_fd, path, events)
                  : -1,
        .is_due = folder >= 0,
        .device = found.st_dev,
        .inode = found.st_ino,
        .looked_ns = since_ns,
        .latest = {.fd = fd, .folder = folder, .number = number, .born_ns = birth_of(fd)},
    };
    if (folder >= 0)
        look_at(watcher, watch, since_ns);
    return fd;
}

// O_PATH neither blocks on a FIFO nor sets off a device, and with O_NOFOLLOW a link is itself.
static int add_map(struct pm_map_watcher *watcher, int folder, uint32_t number, uint64_t since_ns) {
    char name[32];
    snprintf(name, sizeof name, "perf-%u.map", number);
    return add_watch(watcher, openat(folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC), folder, number,
                     since_ns);
}

int pm_map_watcher_add_folder(struct pm_map_watcher *watcher, int fd) {
    pthread_mutex_lock(&watcher->lock);
    int result = add_watch(watcher, fcntl(fd, F_DUPFD_CLOEXEC, 0), -1, 0, 0);
    pthread_mutex_unlock(&watcher->lock);
    return result;
}

int pm_map_watcher_add_map(struct pm_map_watcher *watcher, int folder, uint32_t number) {
    pthread_mutex_lock(&watcher->lock);
    int result = add_map(watcher, folder, number, 0);
    pthread_mutex_unlock(&watcher->lock);
    return result;
}

void pm_map_watcher_drop(struct pm_map_watcher *watcher, int fd) {
    bool was_watched = false;
    pthread_mutex_lock(&watcher->lock);
    for (size_t i = 0; i < watcher->count; i++) {
        if (watcher->watches[i].latest.fd != fd)
            continue;
        if (watcher->watches[i].wd >= 0)
            inotify_rm_watch(watcher->inotify_fd, watcher->watches[i].wd);
        was_watched = true;
        watcher->watches[i] = watcher->watches[--watcher->count];
    }
    struct pm_size_observation *observations =
        (struct pm_size_observation *)watcher->observations.bytes;
    size_t kept = 0;
    for (size_t i = 0; i < watcher->observations.size / sizeof *observations; i++)
        if (observations[i].fd != fd)
            observations[kept++] = observations[i];
    watcher->observations.size = kept * sizeof *observations;
    pthread_mutex_unlock(&watcher->lock);
    // The last close of a deleted file can wait for the disk, while other files' writes go untimed.
    if (was_watched)
        close(fd);
}

static void take_event(struct pm_map_watcher *watcher, const struct inotify_event *event,
                       uint64_t since_ns) {
    for (size_t i = 0; i < watcher->count; i++) {
        struct watch *watch = &watcher->watches[i];
        bool is_folder = watch->latest.folder < 0;
        unsigned number;
        int end = 0;
        if (event->mask & IN_Q_OVERFLOW)
            watch->is_due = !is_folder;
        else if (watch->wd != event->wd)
            continue;
        else if (!is_folder)
            watch->is_due = true;
        else if (event->len && sscanf(event->name, "perf-%9u.map%n", &number, &end) == 1 &&
                 !event->name[end])
            add_map(watcher, watch->latest.fd, number, since_ns);
    }
}

static void look(struct pm_map_watcher *watcher) {
    char events[8192] __attribute__((aligned(__alignof__(struct inotify_event))));
    uint64_t since_ns = watcher->quiet_ns - watcher->wake_ns;
    size_t size_before = watcher->observations.size;
    for (ssize_t size = sizeof events; size > (ssize_t)sizeof events / 2;) {
        watcher->quiet_ns = now_ns();
        size = read(watcher->inotify_fd, events, sizeof events);
        for (ssize_t at = 0; at < size;) {
            const struct inotify_event *event = (const void *)&events[at];
            take_event(watcher, event, since_ns);
            at += sizeof *event + event->len;
        }
    }
    bool is_asked = watcher->answered != watcher->asked;
    for (size_t i = 0; i < watcher->count; i++) {
        struct watch *watch = &watcher->watches[i];
        if (watch->latest.folder >= 0 && (is_asked || watch->is_due))
            look_at(watcher, watch, since_ns);
    }
    if (watcher->observations.size != size_before)
        eventfd_write(watcher->observed_fd, 1);
    watcher->answered = watcher->asked;
    pthread_cond_broadcast(&watcher->has_looked);
}

struct schedstat {
    uint64_t awake_ns;  // running, or waiting for a CPU; 0 if the kernel does not say
    long sleeps;
};

static struct schedstat read_schedstat(int schedstat_fd) {
    char text[96] = "";
    unsigned long long waited_ns;
    struct rusage usage;
    if (getrusage(RUSAGE_THREAD, &usage) || pread(schedstat_fd, text, sizeof text - 1, 0) <= 0 ||
        sscanf(text, "%*u %llu", &waited_ns) != 1)
        return (struct schedstat){0};
    return (struct schedstat){waited_ns + clock_ns(CLOCK_THREAD_CPUTIME_ID), usage.ru_nvcsw};
}

// Sleeps until there is something to read. Returns a time until which there was surely nothing to
// read, or 0.
static uint64_t sleep_on(struct pollfd *fds, int schedstat_fd) {
    struct schedstat before = read_schedstat(schedstat_fd);
    poll(fds, 2, -1);
    uint64_t woken_ns = now_ns();
    struct schedstat after = read_schedstat(schedstat_fd);
    // A second sleep would be a SIGSTOP or a freezer, and is in nobody's accounts.
    bool is_sure = before.awake_ns && after.awake_ns && after.sleeps == before.sleeps + 1;
    return is_sure ? woken_ns - (after.awake_ns - before.awake_ns) : 0;
}

// Raises the thread's priority. A write that is seen late may be taken together with the next, or
// with an exec. Where real-time priority is refused, a short slice gets the CPU first on Linux 6.12
// and later.
static void raise_priority(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_ns, deadline, period;
    } attributes = {sizeof attributes, SCHED_OTHER, .nice = getpriority(PRIO_PROCESS, 0),
                    .slice_ns = MS / 10};
    if (pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){1}))
        syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void pm_map_watcher_run(struct pm_map_watcher *watcher) {
    raise_priority();
    int schedstat_fd = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    struct pollfd fds[] = {{.fd = watcher->ask_fd, .events = POLLIN},
                           {.fd = watcher->inotify_fd, .events = POLLIN}};
    uint64_t spent_ns = 0;  // how far ahead of the clock the looks' budget is spent
    for (bool is_stopping = false; !is_stopping;) {
        uint64_t quiet_ns = sleep_on(fds, schedstat_fd);
        heartbeat_busy(&watcher->heartbeat);
        if (fds[0].revents)
            eventfd_read(watcher->ask_fd, &(eventfd_t){0});
        pthread_mutex_lock(&watcher->lock);
        if (quiet_ns > watcher->quiet_ns)
            watcher->quiet_ns = quiet_ns;
        look(watcher);
        is_stopping = watcher->is_stopping;
        pthread_mutex_unlock(&watcher->lock);
        heartbeat_idle(&watcher->heartbeat);
        if (!fds[1].revents)
            continue;  // only inotify's looks are rate-limited
        uint64_t time_ns = now_ns();
        spent_ns = (spent_ns > time_ns ? spent_ns : time_ns) + LOOK_NS;
        if (spent_ns > time_ns + BURST_NS)
            nanosleep(&(struct timespec){.tv_nsec = LOOK_NS}, NULL);
    }
    if (schedstat_fd >= 0)
        close(schedstat_fd);
}

uint64_t pm_map_watcher_busy_since_ns(const struct pm_map_watcher *watcher) {
    return heartbeat_read(&watcher->heartbeat);
}

void pm_map_watcher_look(struct pm_map_watcher *watcher, bool is_last) {
    pthread_mutex_lock(&watcher->lock);
    if (!watcher->is_stopping) {
        uint64_t ticket = ++watcher->asked;
        watcher->is_stopping = is_last;
        eventfd_write(watcher->ask_fd, 1);
        while (watcher->answered < ticket)
            pthread_cond_wait(&watcher->has_looked, &watcher->lock);
    }
    pthread_mutex_unlock(&watcher->lock);
}

size_t pm_map_watcher_take(struct pm_map_watcher *watcher, struct pm_size_observation *to,
                           size_t room) {
    pthread_mutex_lock(&watcher->lock);
    struct buffer *observations = &watcher->observations;
    size_t size = observations->size < room * sizeof *to ? observations->size : room * sizeof *to;
    if (size) {
        memcpy(to, observations->bytes, size);
        observations->size -= size;
        memmove(observations->bytes, observations->bytes + size, observations->size);
    }
    pthread_mutex_unlock(&watcher->lock);
    return size / sizeof *to;
}
