// Preloaded, it shifts the wall clock and the boot clock by the two s64 in the file $FALSE_CLOCK.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *seconds;

__attribute__((constructor)) static void begin(void) {
    const char *path = getenv("FALSE_CLOCK");
    int fd = path ? open(path, O_RDONLY) : -1;
    if (fd >= 0) seconds = mmap(NULL, 16, PROT_READ, MAP_SHARED, fd, 0), close(fd);
}

int clock_gettime(clockid_t clock, struct timespec *t) {
    int result = syscall(SYS_clock_gettime, clock, t);
    if (seconds && clock == CLOCK_REALTIME) t->tv_sec += seconds[0];
    if (seconds && clock == CLOCK_BOOTTIME) t->tv_sec += seconds[1];
    return result;
}
