// Keeps threads busy at the leaves of a call tree: 19 frames deep, and 8 to the LEVELS distinct stacks.
// Usage: tree SECONDS THREADS [LEVELS], with at most 6 levels
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#define DEPTH 17  // and two frames of libc's

typedef void branch(int level, unsigned long route);
static branch *branches[8];
static volatile int is_over;
static int levels = 6;

#define BRANCH(name)                                                        \
    __attribute__((noipa)) static void name(int level, unsigned long route) { \
        if (level < levels) branches[route & 7](level + 1, route >> 3);     \
        else for (volatile int i = 0; i < 2000; i++) continue;              \
        __asm__ volatile("");                                               \
    }
BRANCH(parse) BRANCH(plan) BRANCH(scan) BRANCH(join) BRANCH(sort) BRANCH(hash) BRANCH(encode) BRANCH(reply)
static branch *branches[8] = {parse, plan, scan, join, sort, hash, encode, reply};

__attribute__((noipa)) static void trunk(int depth, unsigned long seed) {
    if (depth < DEPTH - levels) trunk(depth + 1, seed);
    while (!is_over) {
        seed = seed * 6364136223846793005ul + 1442695040888963407ul;
        branches[seed >> 61](1, seed >> 33);
    }
}

static void *work(void *seed) {
    trunk(1, (unsigned long)seed);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    if (argc > 3) levels = atoi(argv[3]);
    double seconds = atof(argv[1]);
    pthread_t thread;
    for (long i = 0; i < atoi(argv[2]); i++) pthread_create(&thread, NULL, work, (void *)i);
    nanosleep(&(struct timespec){(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)}, NULL);
    is_over = 1;
    return 0;
}
