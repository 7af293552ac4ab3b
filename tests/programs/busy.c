// Spends half a second where its argument says.
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static int is_time_left(void) { return clock() < CLOCKS_PER_SEC / 2; }

__attribute__((noipa, noreturn)) void never_returns(void) {
    while (is_time_left())
        for (volatile int i = 0; i < 200000; i++) continue;
    exit(0);
}

// The call is its last instruction, so the return address lies beyond it.
__attribute__((noipa)) void ends_in_a_call(void) { never_returns(); }

__attribute__((noipa)) void innocent_neighbour(void) { abort(); }

int main(int argc, char **argv) {
    static char zeros[1 << 20];
    struct timespec t;
    int fd = open("/dev/zero", O_RDONLY);
    if (argc < 2) ends_in_a_call();
    while (is_time_left())
        for (int i = 0; i < 1000; i++)
            if (!strcmp(argv[1], "vdso")) clock_gettime(CLOCK_MONOTONIC, &t);
            else if (read(fd, zeros, sizeof zeros / 16) < 0) return 1;
    return 0;
}
