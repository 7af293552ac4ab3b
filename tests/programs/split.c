// Splits its CPU time 60/30/10 by the clock. Usage: split SECONDS [ROUNDS]
// A virtual machine's pause counts as CPU time. With short rounds, it falls on all three alike.
#include <stdlib.h>
#include <time.h>

static double cpu_seconds(void) {
    struct timespec t;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    return (double)t.tv_sec + (double)t.tv_nsec / 1e9;
}

#define BURNER(name)                                            \
    __attribute__((noipa)) void name(double until) {            \
        while (cpu_seconds() < until)                           \
            for (volatile int i = 0; i < 200000; i++) continue; \
    }

BURNER(sixty)
BURNER(thirty)
BURNER(ten)

int main(int argc, char **argv) {
    double start = cpu_seconds(), seconds = argc > 1 ? atof(argv[1]) : 1;
    int rounds = argc > 2 ? atoi(argv[2]) : 1;
    for (int round = 0; round < rounds; round++) {
        sixty(start + (round + 0.6) * seconds / rounds);
        thirty(start + (round + 0.9) * seconds / rounds);
        ten(start + (round + 1.0) * seconds / rounds);
    }
    return 0;
}
