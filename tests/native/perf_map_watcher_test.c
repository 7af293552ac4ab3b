// The perf-map watcher, built with ASan and UBSan. tests/live/jit checks the times that it gives.
// Usage: perf_map_watcher_test CASE
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "cases.h"
#include "jit/api.h"

static struct pm_map_watcher *watcher;
static int slow_fd = -1;

static void *look_once(void *unused) {
    pm_map_watcher_look(watcher, true);
    return unused;
}

static void *run(void *unused) {
    pm_map_watcher_run(watcher);
    return unused;
}

// Stands for a busy disk: the slow file does not close until the watcher has had another look.
int close(int fd) {
    if (fd == slow_fd) {
        pthread_t asker;
        assert(!pthread_create(&asker, NULL, look_once, NULL));
        assert(!pthread_timedjoin_np(asker, NULL, &(struct timespec){.tv_sec = time(NULL) + 20}));
        slow_fd = -1;
    }
    return (int)syscall(SYS_close, fd);
}

static void a_file_that_is_slow_to_close_holds_up_no_look(void) {
    char path[] = "/tmp/perf-maps-XXXXXX";
    int folder = open(mkdtemp(path), O_PATH);
    assert(!close(openat(folder, "perf-1.map", O_CREAT | O_WRONLY, 0600)));
    assert((watcher = pm_map_watcher_new(eventfd(0, 0), 0)));
    assert((slow_fd = pm_map_watcher_add_map(watcher, pm_map_watcher_add_folder(watcher, folder),
                                             1)) >= 0);
    assert(!unlinkat(folder, "perf-1.map", 0) && !rmdir(path));
    pthread_t runner;
    assert(!pthread_create(&runner, NULL, run, NULL));
    pm_map_watcher_drop(watcher, slow_fd);
    assert(slow_fd < 0 && !pthread_join(runner, NULL));
    pm_map_watcher_free(watcher);
}

MAIN((void)0, (void)0, CASE(a_file_that_is_slow_to_close_holds_up_no_look))
