// Dies in a known way. Usage: crasher WAY [PATH]
//
// It first waits for a line of input, or for its end.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#define APART __attribute__((noipa))
#define SIZE (16 * (size_t)getpagesize())
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

static char *volatile buffer;
static void *volatile library;
static void (*volatile entry)(long);
static volatile long sink;
static sigjmp_buf resume;

APART void make_buffer(void) { buffer = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0); }
APART void map_file(int fd) { buffer = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, fd, 0); }
APART void free_buffer(void) { sink = munmap(buffer, SIZE); }
APART void seal_buffer(void) { sink = mprotect(buffer, SIZE, PROT_READ); }
APART void add_guard(void) { sink = mprotect(buffer + SIZE / 2, SIZE / 2, PROT_NONE); }
APART void move_buffer(char *to) { sink = (long)mremap(buffer, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, to); }
APART void read_buffer(size_t at) { sink = buffer[at]; }
APART void write_buffer(size_t at) { buffer[at] = 1; }
APART void load_plugin(const char *path) { library = dlopen(path, RTLD_NOW), entry = dlsym(library, "greet"); }
APART void unload_plugin(void) { sink = dlclose(library); }
APART void call_plugin(void) { entry(1), sink++; }
APART void give_up(void) { abort(); }
APART long recurse(long depth) { volatile char room[256] = {1}; return recurse(depth + 1) + room[0]; }
APART void hoard(void) { buffer = mmap(NULL, 24 << 20, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0), memset(buffer, 1, 24 << 20); }
APART void creep(void) { buffer = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0), memset(buffer, 1, 1 << 20); }

APART void go_wrong(void) {
#ifdef __aarch64__
    __asm__("udf #0");
#else
    __asm__("ud2");
#endif
}

static void *tidy(void *unused) {
    prctl(PR_SET_NAME, "janitor");
    free_buffer();
    return unused;
}

static void *overflow(void *unused) { return (char *)unused + recurse(0); }

static void in_thread(void *(*run)(void *)) {
    pthread_t thread;
    pthread_create(&thread, NULL, run, NULL);
    pthread_join(thread, NULL);
}

static void recover(int number) { siglongjmp(resume, number); }
static void raise_again(int number) { signal(number, SIG_DFL), raise(number); }
static void report_and_abort(int number) { give_up(); }

static void fault_and_recover(long times) {
    signal(SIGSEGV, recover);
    for (volatile long left = times; left--;)
        if (!sigsetjmp(resume, 1)) write_buffer(0);
}

int main(int count, char **arguments) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){1, 1});  // which stops a pipe's too
    getchar();
    const char *way = arguments[1], *path = arguments[2];
#define WAY(name) if (!strcmp(way, name))
    WAY("unmapped") make_buffer(), in_thread(tidy), usleep(50000), read_buffer(8);
    WAY("long-unmapped") make_buffer(), usleep(700000), in_thread(tidy), usleep(700000), read_buffer(8);
    WAY("unloaded") load_plugin(path), call_plugin(), unload_plugin(), usleep(50000), call_plugin();
    WAY("moved") {
        make_buffer();
        char *to = buffer;
        make_buffer(), move_buffer(to), read_buffer(8);
    }
    WAY("null") read_buffer(8);
    WAY("wild") buffer = (char *)0x123450000, write_buffer(0);
    WAY("sealed") make_buffer(), seal_buffer(), write_buffer(8);
    WAY("guard") make_buffer(), add_guard(), write_buffer(SIZE / 2);
    WAY("short-file") map_file(open(path, O_RDONLY)), read_buffer(SIZE - 1);
    WAY("overflow") recurse(0);
    WAY("thread-overflow") in_thread(overflow);
    WAY("illegal") go_wrong();
    WAY("abort") give_up();
    WAY("raised-again") signal(SIGSEGV, raise_again), make_buffer(), free_buffer(), read_buffer(8);
    WAY("handler-aborts") signal(SIGSEGV, report_and_abort), make_buffer(), free_buffer(), read_buffer(8);
    WAY("recovers") fault_and_recover(200000);
    WAY("recovers-then-aborts") fault_and_recover(10), give_up();
    WAY("waits") pause();
    WAY("greedy") for (hoard();; usleep(10000)) creep();
}
