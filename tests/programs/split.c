// Splits its CPU time 60/30/10. Usage: split SECONDS [ROUNDS]
#include <stdlib.h>

#include "stopwatch.h"

static struct stopwatch watch;

static double cpu_seconds(void) { return seconds_run(&watch); }

#define BURNER(name)                                            \
    __attribute__((noipa)) void name(double until) {            \
        while (cpu_seconds() < until)                           \
            for (volatile int i = 0; i < 200000; i++) continue; \
    }

BURNER(sixty)
BURNER(thirty)
BURNER(ten)

int main(int argc, char **argv) {
    double seconds = argc > 1 ? atof(argv[1]) : 1;
    int rounds = argc > 2 ? atoi(argv[2]) : 1;
    watch = start_stopwatch();
    for (int round = 0; round < rounds; round++) {
        sixty((round + 0.6) * seconds / rounds);
        thirty((round + 0.9) * seconds / rounds);
        ten((round + 1.0) * seconds / rounds);
    }
    return 0;
}
