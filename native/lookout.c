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

#include "buffer.h"
#include "clock.h"
#include "perfmapd.h"

#define MOST_WATCHES 4096
#define MOST_MARKS 65536
// Each wake-up costs the writer too. After a burst of them, writes are left to gather.
#define LOOK_NS (2 * MS)
#define BURST_NS (100 * LOOK_NS)

struct watch {
    int wd;  // negative if inotify would not take it
    bool is_due;
    bool has_gone_unmarked;
    dev_t device;
    ino_t inode;
    uint64_t looked_ns;
    struct pm_mark latest;  // a folder's has only `fd`, and -1 for `folder`
};

struct pm_lookout {
    pthread_mutex_t lock;  // guards all below
    pthread_cond_t has_looked;
    int inotify_fd, ask_fd, marked_fd;
    struct watch *watches;
    size_t count;
    struct buffer marks;
    uint64_t wake_ns;
    uint64_t quiet_ns;  // every event from before this has been dealt with
    uint64_t asked, answered;
    bool is_stopping;
};

struct pm_lookout *pm_lookout_new(int marked_fd, uint64_t wake_ns) {
    struct pm_lookout *lookout = malloc(sizeof *lookout);
    if (!lookout) return NULL;
    *lookout = (struct pm_lookout){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_looked = PTHREAD_COND_INITIALIZER,
        .inotify_fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK),  // without it, only asking looks
        .ask_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .marked_fd = marked_fd,
        .wake_ns = wake_ns,
        .quiet_ns = now_ns(),
        .watches = calloc(MOST_WATCHES, sizeof(struct watch)),
    };
    if (lookout->ask_fd >= 0 && lookout->watches) return lookout;
    pm_lookout_free(lookout);
    return NULL;
}

void pm_lookout_free(struct pm_lookout *lookout) {
    for (size_t i = 0; i < lookout->count; i++) close(lookout->watches[i].latest.fd);
    if (lookout->inotify_fd >= 0) close(lookout->inotify_fd);
    if (lookout->ask_fd >= 0) close(lookout->ask_fd);
    free(lookout->watches);
    buffer_deinit(&lookout->marks);
    free(lookout);
}

static int64_t monotonic(uint64_t wall_ns) { return (int64_t)(wall_ns - clock_ns(CLOCK_REALTIME) + now_ns()); }

static int64_t birth_of(int fd) {
    struct statx found;
    if (statx(fd, "", AT_EMPTY_PATH, STATX_BTIME, &found) || !(found.stx_mask & STATX_BTIME)) return INT64_MAX;
    return monotonic(ns_of((struct timespec){found.stx_btime.tv_sec, found.stx_btime.tv_nsec}));
}

static void look_at(struct pm_lookout *lookout, struct watch *watch, uint64_t since_ns) {
    struct pm_mark *mark = &watch->latest;
    uint64_t last_ns = watch->looked_ns, before_ns = now_ns();
    bool is_due = watch->is_due;
    struct stat found;
    watch->is_due = false;
    if (lookout->marks.size >= MOST_MARKS * sizeof *mark || fstat(mark->fd, &found)) {
        watch->has_gone_unmarked = true;
        return;
    }
    uint64_t seen_ns = now_ns(), mtime_ns = ns_of(found.st_mtim);
    watch->looked_ns = before_ns - lookout->wake_ns;
    if (!is_due && mark->size == (uint64_t)found.st_size && mark->mtime_ns == mtime_ns) return;
    // The file's own time bounds a write that we were slow to see.
    int64_t latest_ns = monotonic(mtime_ns + PM_FILE_CLOCK_LAG_NS);
    if (latest_ns < 1) latest_ns = 1;
    bool is_timed = watch->wd >= 0 && !watch->has_gone_unmarked && (uint64_t)latest_ns > since_ns;
    mark->since_ns = is_timed && last_ns ? since_ns : last_ns;
    mark->seen_ns = (uint64_t)latest_ns > mark->since_ns && (uint64_t)latest_ns < seen_ns ? (uint64_t)latest_ns : seen_ns;
    mark->size = (uint64_t)found.st_size;
    mark->mtime_ns = mtime_ns;
    watch->has_gone_unmarked = false;
    buffer_add(&lookout->marks, mark, sizeof *mark);
}

// Takes `fd`, and returns the descriptor by which the file is known, which may be an earlier one.
static int add_watch(struct pm_lookout *lookout, int fd, int folder, uint32_t number, uint64_t since_ns) {
    struct stat found;
    if (fd < 0) return -errno;
    int result = fstat(fd, &found) ? -errno : lookout->count == MOST_WATCHES ? -ENOSPC : fd;
    for (size_t i = 0; result == fd && i < lookout->count; i++) {
        const struct watch *known = &lookout->watches[i];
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
    struct watch *watch = &lookout->watches[lookout->count++];
    *watch = (struct watch){
        .wd = folder < 0 || S_ISREG(found.st_mode) ? inotify_add_watch(lookout->inotify_fd, path, events) : -1,
        .is_due = folder >= 0,
        .device = found.st_dev,
        .inode = found.st_ino,
        .looked_ns = since_ns,
        .latest = {.fd = fd, .folder = folder, .number = number, .born_ns = birth_of(fd)},
    };
    if (folder >= 0) look_at(lookout, watch, since_ns);
    return fd;
}

// O_PATH neither blocks on a FIFO nor sets off a device, and with O_NOFOLLOW a link is itself.
static int add_map(struct pm_lookout *lookout, int folder, uint32_t number, uint64_t since_ns) {
    char name[32];
    snprintf(name, sizeof name, "perf-%u.map", number);
    return add_watch(lookout, openat(folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC), folder, number, since_ns);
}

int pm_lookout_add_folder(struct pm_lookout *lookout, int fd) {
    pthread_mutex_lock(&lookout->lock);
    int result = add_watch(lookout, fcntl(fd, F_DUPFD_CLOEXEC, 0), -1, 0, 0);
    pthread_mutex_unlock(&lookout->lock);
    return result;
}

int pm_lookout_add_map(struct pm_lookout *lookout, int folder, uint32_t number) {
    pthread_mutex_lock(&lookout->lock);
    int result = add_map(lookout, folder, number, 0);
    pthread_mutex_unlock(&lookout->lock);
    return result;
}

void pm_lookout_drop(struct pm_lookout *lookout, int fd) {
    bool was_watched = false;
    pthread_mutex_lock(&lookout->lock);
    for (size_t i = 0; i < lookout->count; i++) {
        if (lookout->watches[i].latest.fd != fd) continue;
        if (lookout->watches[i].wd >= 0) inotify_rm_watch(lookout->inotify_fd, lookout->watches[i].wd);
        was_watched = true;
        lookout->watches[i] = lookout->watches[--lookout->count];
    }
    struct pm_mark *marks = (struct pm_mark *)lookout->marks.bytes;
    size_t kept = 0;
    for (size_t i = 0; i < lookout->marks.size / sizeof *marks; i++)
        if (marks[i].fd != fd) marks[kept++] = marks[i];
    lookout->marks.size = kept * sizeof *marks;
    pthread_mutex_unlock(&lookout->lock);
    // The last close of a deleted file can wait for the disk, while other files' writes go untimed.
    if (was_watched) close(fd);
}

static void take_event(struct pm_lookout *lookout, const struct inotify_event *event, uint64_t since_ns) {
    for (size_t i = 0; i < lookout->count; i++) {
        struct watch *watch = &lookout->watches[i];
        bool is_folder = watch->latest.folder < 0;
        unsigned number;
        int end = 0;
        if (event->mask & IN_Q_OVERFLOW) watch->is_due = !is_folder;
        else if (watch->wd != event->wd) continue;
        else if (!is_folder) watch->is_due = true;
        else if (event->len && sscanf(event->name, "perf-%9u.map%n", &number, &end) == 1 && !event->name[end])
            add_map(lookout, watch->latest.fd, number, since_ns);
    }
}

static void look(struct pm_lookout *lookout) {
    char events[8192] __attribute__((aligned(__alignof__(struct inotify_event))));
    uint64_t since_ns = lookout->quiet_ns - lookout->wake_ns;
    size_t marked = lookout->marks.size;
    for (ssize_t size = sizeof events; size > (ssize_t)sizeof events / 2;) {
        lookout->quiet_ns = now_ns();
        size = read(lookout->inotify_fd, events, sizeof events);
        for (ssize_t at = 0; at < size; at += sizeof(struct inotify_event) + ((struct inotify_event *)&events[at])->len)
            take_event(lookout, (struct inotify_event *)&events[at], since_ns);
    }
    bool is_asked = lookout->answered != lookout->asked;
    for (size_t i = 0; i < lookout->count; i++) {
        struct watch *watch = &lookout->watches[i];
        if (watch->latest.folder >= 0 && (is_asked || watch->is_due)) look_at(lookout, watch, since_ns);
    }
    if (lookout->marks.size != marked) eventfd_write(lookout->marked_fd, 1);
    lookout->answered = lookout->asked;
    pthread_cond_broadcast(&lookout->has_looked);
}

struct account {
    uint64_t awake_ns;  // running, or waiting for a CPU; 0 if the kernel does not say
    long sleeps;
};

static struct account read_account(int schedstat_fd) {
    char text[96] = "";
    unsigned long long waited_ns;
    struct rusage usage;
    if (getrusage(RUSAGE_THREAD, &usage) || pread(schedstat_fd, text, sizeof text - 1, 0) <= 0 ||
        sscanf(text, "%*u %llu", &waited_ns) != 1)
        return (struct account){0};
    return (struct account){waited_ns + clock_ns(CLOCK_THREAD_CPUTIME_ID), usage.ru_nvcsw};
}

// Returns a time until which there was surely nothing to read, or 0.
static uint64_t sleep_on(struct pollfd *fds, int schedstat_fd) {
    struct account before = read_account(schedstat_fd);
    poll(fds, 2, -1);
    uint64_t woken_ns = now_ns();
    struct account after = read_account(schedstat_fd);
    // A second sleep would be a SIGSTOP or a freezer, and is in nobody's accounts.
    bool is_sure = before.awake_ns && after.awake_ns && after.sleeps == before.sleeps + 1;
    return is_sure ? woken_ns - (after.awake_ns - before.awake_ns) : 0;
}

// A write that is seen late may be taken together with the next, or with an exec. Where real-time
// priority is refused, a short slice gets the CPU first on Linux 6.12 and later.
static void be_prompt(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_ns, deadline, period;
    } attributes = {sizeof attributes, SCHED_OTHER, .nice = getpriority(PRIO_PROCESS, 0), .slice_ns = MS / 10};
    if (pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){1}))
        syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void pm_lookout_run(struct pm_lookout *lookout) {
    be_prompt();
    int schedstat_fd = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    struct pollfd fds[] = {{.fd = lookout->ask_fd, .events = POLLIN}, {.fd = lookout->inotify_fd, .events = POLLIN}};
    uint64_t spent_ns = 0;  // the time up to which looks have been paid for
    for (bool is_stopping = false; !is_stopping;) {
        uint64_t quiet_ns = sleep_on(fds, schedstat_fd);
        if (fds[0].revents) eventfd_read(lookout->ask_fd, &(eventfd_t){0});
        pthread_mutex_lock(&lookout->lock);
        if (quiet_ns > lookout->quiet_ns) lookout->quiet_ns = quiet_ns;
        look(lookout);
        is_stopping = lookout->is_stopping;
        pthread_mutex_unlock(&lookout->lock);
        if (!fds[1].revents) continue;  // whoever asked is waiting, and has paid
        uint64_t time_ns = now_ns();
        spent_ns = (spent_ns > time_ns ? spent_ns : time_ns) + LOOK_NS;
        if (spent_ns > time_ns + BURST_NS) nanosleep(&(struct timespec){.tv_nsec = LOOK_NS}, NULL);
    }
    if (schedstat_fd >= 0) close(schedstat_fd);
}

void pm_lookout_look(struct pm_lookout *lookout, bool is_last) {
    pthread_mutex_lock(&lookout->lock);
    if (!lookout->is_stopping) {
        uint64_t ticket = ++lookout->asked;
        lookout->is_stopping = is_last;
        eventfd_write(lookout->ask_fd, 1);
        while (lookout->answered < ticket) pthread_cond_wait(&lookout->has_looked, &lookout->lock);
    }
    pthread_mutex_unlock(&lookout->lock);
}

size_t pm_lookout_take(struct pm_lookout *lookout, struct pm_mark *to, size_t room) {
    pthread_mutex_lock(&lookout->lock);
    struct buffer *marks = &lookout->marks;
    size_t size = marks->size < room * sizeof *to ? marks->size : room * sizeof *to;
    if (size) {
        memcpy(to, marks->bytes, size);
        memmove(marks->bytes, marks->bytes + size, marks->size -= size);
    }
    pthread_mutex_unlock(&lookout->lock);
    return size / sizeof *to;
}
