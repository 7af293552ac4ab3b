// Faults on a shared page after another, at a steady rate or as fast as it can, in each of several
// processes. Prints how many faults they made, and in how many seconds.
// Usage: faults PROCESSES SECONDS FAULTS_A_SECOND    0 is as fast as it can
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGES 4096
#define BURST 64

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

__attribute__((noipa)) long fault(char *memory, double start, double seconds, double rate) {
    long count = 0, page = getpagesize();
    for (double elapsed; (elapsed = now() - start) < seconds;) {
        if (rate && count > rate * elapsed) {
            usleep(200);
            continue;
        }
        // A read would map its neighbours too.
        for (int i = 0; i < BURST; i++) ((volatile char *)memory)[count++ % PAGES * page] = 1;
        if (count % PAGES == 0) madvise(memory, PAGES * page, MADV_DONTNEED);
    }
    return count;
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    int processes = atoi(argv[1]), flags = MAP_SHARED | MAP_ANONYMOUS;
    char *memory = mmap(NULL, PAGES * getpagesize(), PROT_READ | PROT_WRITE, flags, -1, 0);
    long *total = mmap(NULL, sizeof *total, PROT_READ | PROT_WRITE, flags, -1, 0);
    double start = now();
    for (int i = 0; i < processes; i++) {
        if (fork()) continue;
        __sync_fetch_and_add(total, fault(memory, start, atof(argv[2]), atof(argv[3]) / processes));
        return 0;
    }
    while (wait(NULL) > 0) continue;
    printf("%ld %f\n", *total, now() - start);
}
