// Measures how many operations a process that is not recorded gets done in a second.
// Usage: bystander SECONDS KIND... It prints a rate for each: faults, mmaps, writes or syscalls.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define BATCH 256
#define ANON (MAP_PRIVATE | MAP_ANONYMOUS)

static size_t page;
static char *memory;
static int file;

static void fault(void) {
    for (int i = 0; i < BATCH; i++) memory[i * page] = 1;
    madvise(memory, BATCH * page, MADV_DONTNEED);
}

static void map_and_unmap(void) {
    for (int i = 0; i < BATCH; i++) munmap(mmap(NULL, page, PROT_READ, ANON, -1, 0), page);
}

static void write_a_byte(void) {
    for (int i = 0; i < BATCH; i++) if (pwrite(file, "", 1, 0) != 1) abort();
}

static void call(void) {
    for (int i = 0; i < BATCH; i++) syscall(SYS_getppid);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// The rate of the quickest batch, since whatever else runs only ever slows one down.
static double rate_of(void (*batch)(void), double seconds) {
    double least = seconds, began = now();
    for (double end = began + seconds, ended; began < end; began = ended) {
        batch();
        if ((ended = now()) - began < least) least = ended - began;
    }
    return BATCH / least;
}

int main(int argc, char **argv) {
    page = (size_t)getpagesize();
    memory = mmap(NULL, BATCH * page, PROT_READ | PROT_WRITE, ANON, -1, 0);
    madvise(memory, BATCH * page, MADV_NOHUGEPAGE);
    file = memfd_create("bystander", 0);
    for (int i = 2; i < argc; i++) {
        void (*batch)(void) = !strcmp(argv[i], "faults")   ? fault
                              : !strcmp(argv[i], "mmaps")  ? map_and_unmap
                              : !strcmp(argv[i], "writes") ? write_a_byte
                                                           : call;
        printf("%.0f\n", rate_of(batch, atof(argv[1])));
    }
    return 0;
}
