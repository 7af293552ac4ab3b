// Leaks from two places, amid churn from a third. Usage: leaker ROUNDS CHURN PAUSE_US
//
// Each round leaks 3 pages and 1 MiB, and maps and unmaps CHURN times. It then prints its pid, and
// waits for the end of its input.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static char *volatile latest;

static void map(size_t size) {
    latest = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (latest == MAP_FAILED) exit(1);
}

__attribute__((noipa)) void leak_small(void) {
    map(3 * getpagesize());
    *latest = 1;
}

__attribute__((noipa)) void leak_large(void) {
    map(2 << 20);
    munmap(latest, 1 << 20);
    latest = NULL;
}

__attribute__((noipa)) void churn(void) {
    map(getpagesize());
    munmap(latest, getpagesize());
    latest = NULL;
}

int main(int count, char **arguments) {
    for (long rounds = atol(arguments[1]); rounds--;) {
        leak_small();
        leak_large();
        for (long times = atol(arguments[2]); times--;) churn();
        usleep(atol(arguments[3]));
    }
    printf("%d\n", getpid()), fflush(stdout);
    while (getchar() != EOF) continue;
}
