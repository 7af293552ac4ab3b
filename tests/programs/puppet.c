// Does what each line of its input says, and answers with one number. Numbers are decimal.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "stopwatch.h"

#define BURNER(name)                                                       \
    __attribute__((noipa)) void *name(void *ms) {                          \
        struct stopwatch watch = start_stopwatch();                        \
        while (seconds_run(&watch) * 1000 < (long)ms)                      \
            for (volatile int i = 0; i < 200000; i++) continue;            \
        return NULL;                                                       \
    }

BURNER(burn)
BURNER(burn_in_thread)
BURNER(burn_in_child)

static pthread_barrier_t go;
static pthread_t waiting[4096];
static long waiting_count, thread_ms;

static void *wait_then_burn(void *unused) {
    prctl(PR_SET_NAME, "worker");
    pthread_barrier_wait(&go);
    return burn_in_thread((void *)thread_ms), unused;
}

static long start_threads(long count) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 18);
    pthread_barrier_init(&go, NULL, count + 1);
    for (waiting_count = 0; waiting_count < count; waiting_count++)
        if (pthread_create(&waiting[waiting_count], &small, wait_then_burn, NULL)) return -1;
    return 0;
}

static long finish_threads(long ms) {
    thread_ms = ms;
    pthread_barrier_wait(&go);
    while (waiting_count) pthread_join(waiting[--waiting_count], NULL);
    return 0;
}

static long call_plugin(const char *path, const char *name, long ms, int unlinks) {
    void *handle = dlopen(path, RTLD_NOW);
    void (*function)(long) = handle ? dlsym(handle, name) : NULL;
    if (!function || (unlinks && unlink(path))) return -1;
    struct stopwatch watch = start_stopwatch();
    while (seconds_run(&watch) * 1000 < ms) function(200000);
    dlclose(handle);
    return (long)function;
}

static long map(long at, long size, int prot, const char *path, long offset) {
    int fd = *path ? open(path, O_RDONLY) : -1;
    int flags = MAP_PRIVATE | (at ? MAP_FIXED : 0) | (fd < 0 ? MAP_ANONYMOUS : 0);
    long result = (long)mmap((void *)at, size, prot, flags, fd, offset);
    if (fd >= 0) close(fd);
    return result;
}

// Splits one mapping until the kernel allows no more. Returns its first page that is still in one piece.
static long fill(void) {
    long page = getpagesize(), at = map(0, page << 21, PROT_NONE, "", 0);
    while (!mprotect((void *)at, page, PROT_READ)) at += 2 * page;
    return at + 2 * page;
}

// Grows and shrinks a buffer, as realloc does, so many times.
__attribute__((noipa)) long resize(long times) {
    long page = getpagesize(), size = page;
    void *buffer = (void *)map(0, size, PROT_READ | PROT_WRITE, "", 0);
    for (long next; times--; size = next)
        buffer = mremap(buffer, size, next = (times % 64 + 2) * page, MREMAP_MAYMOVE);
    return (long)buffer;
}

static void *exec_in_thread(void *path) { return execl(path, path, NULL), NULL; }

// A process that shares our address space, and maps a page when it is asked to.
static char clone_stack[1 << 16] __attribute__((aligned(16)));
static volatile long clone_answer = 1;

static int obey_in_clone(void *unused) {
    for (pid_t parent = getppid(); getppid() == parent; usleep(1000))
        if (!clone_answer) clone_answer = map(0, getpagesize(), PROT_READ | PROT_EXEC, "", 0);
    return unused != NULL;
}

static long ask_clone(void) {
    for (clone_answer = 0; !clone_answer;) usleep(1000);
    return clone_answer;
}

static void *obey(void *unused) {
    char line[8192], word[32];
    while (fgets(line, sizeof line, stdin)) {
        long a = 0, b = 0, c = 0, d = 0, result = 0;
        char path[4096] = "", name[256] = "";
        sscanf(line, "%31s %ld %ld %ld %ld %4095s %255s", word, &a, &b, &c, &d, path, name);
#define ON(text) else if (!strcmp(word, text))
        if (!strcmp(word, "pid")) result = getpid();
        ON("mmap") result = map(a, b, c, path, d);
        ON("munmap") result = munmap((void *)a, b);
        ON("mprotect") result = mprotect((void *)a, b, c);
        ON("mremap") result = (long)mremap((void *)a, b, c, MREMAP_MAYMOVE | (d ? MREMAP_FIXED : 0), d);
        ON("madvise") result = madvise((void *)a, b, c);
        ON("aio") syscall(SYS_io_setup, 8, &result);
        ON("fill") result = fill();
        ON("exec") printf("0\n"), fflush(stdout), execl(path, path, NULL);
        ON("thread-exec") {
            pthread_t thread;
            printf("0\n"), fflush(stdout);
            pthread_create(&thread, NULL, exec_in_thread, path);
            pause();
        }
        ON("share") result = clone(obey_in_clone, clone_stack + sizeof clone_stack, CLONE_VM | SIGCHLD, NULL);
        ON("share-mmap") result = ask_clone();
        ON("dumpable") result = prctl(PR_SET_DUMPABLE, a);
        ON("sbrk") result = (long)sbrk(a);
        ON("storm") while (a--) munmap((void *)map(0, getpagesize(), b ?: PROT_READ | PROT_EXEC, "", 0), getpagesize());
        ON("resize") result = resize(a);
        ON("burn") burn((void *)a);
        ON("address") result = (long)burn;
        ON("threads") result = start_threads(a);
        ON("finish") result = finish_threads(a);
        ON("plugin") result = call_plugin(path, name, a, b);
        ON("child") {
            if (!(result = fork())) burn_in_child((void *)a), _exit(0);
            waitpid(result, NULL, 0);
        }
        ON("fork") {  // the child takes over the input
            if ((result = fork())) wait(NULL), exit(0);
            result = getpid();
        }
        ON("hand-over") {  // a new thread takes over the input, and this one exits
            pthread_t next;
            printf("0\n"), fflush(stdout);
            pthread_create(&next, NULL, obey, NULL);
            pthread_exit(NULL);
        }
        printf("%ld\n", result), fflush(stdout);
    }
    exit(0);
    return unused;
}

int main(void) { obey(NULL); }
