// Makes some random changes to its map, says what /proc then shows, and is gone.
// Usage: brief SEED. For some seeds it ends in an exec of itself, and for some it is sampled.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define PAGES 64

static char maps[1 << 16], line[64];

static long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

// It allocates nothing, so the map stays as it was read.
static void tell(void) {
    int fd = open("/proc/self/maps", O_RDONLY);
    long size = 0;
    for (long more; (more = read(fd, maps + size, sizeof maps - size)) > 0;) size += more;
    close(fd);
    if (write(1, line, sprintf(line, "@ %d %ld\n", getpid(), now_ns())) < 0 || write(1, maps, size) < 0) exit(1);
}

int main(int argc, char **argv) {
    long page = getpagesize(), seed = atol(argv[argc - 1]);
    int self = open("/proc/self/exe", O_RDONLY), private = MAP_PRIVATE | MAP_FIXED;
    char *code = mmap(NULL, 2 * PAGES * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *data = code + PAGES * page;
    srand(seed);
    for (int step = 0; step < 40; step++) {
        long at = rand() % (PAGES - 4) * page, size = (1 + rand() % 4) * page;
        char *either = (rand() % 2 ? code : data) + at;
        switch (rand() % 7) {
        case 0: mmap(either, size, PROT_READ | PROT_WRITE, private | MAP_ANONYMOUS, -1, 0); break;
        case 1: mmap(code + at, size, PROT_READ | PROT_EXEC, private, self, 0); break;
        case 2: mmap(either, size, PROT_READ | PROT_WRITE, private, self, page); break;
        case 3: munmap(either, size); break;
        case 4: mprotect(either, size, PROT_READ); break;
        case 5: mremap(data + at, page, size, MREMAP_MAYMOVE | MREMAP_FIXED, data + (at + 9 * page) % ((PAGES - 4) * page)); break;
        case 6: sbrk(size), sbrk(rand() % 2 * -page); break;
        }
        if (step % 20 == 19) tell();
    }
    for (long until = now_ns() + seed % 2 * 2000000; now_ns() < until;) continue;
    if (seed % 5 == 0) sprintf(line, "%ld", seed + 1001), execl("/proc/self/exe", argv[0], line, NULL);
    return 0;
}
