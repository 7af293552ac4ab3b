// Burns CPU time in one long process and in many short processes or threads, and prints the seconds that
// each side took, as the kernel counts them.
// Usage: burn processes|threads|kernel COUNT MICROSECONDS
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double each;

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static inline __attribute__((always_inline)) void spin(double length) {
    for (double end = seconds(CLOCK_THREAD_CPUTIME_ID) + length; seconds(CLOCK_THREAD_CPUTIME_ID) < end;)
        for (volatile int i = 0; i < 20000; i++) continue;
}

__attribute__((noipa)) void long_work(double length) { spin(length); }

__attribute__((noipa)) void *short_work(void *unused) {
    prctl(PR_SET_NAME, "short");
    spin(each);
    return unused;
}

static void *read_zeros(void *length) {
    static char zeros[1 << 20];
    prctl(PR_SET_NAME, "short");
    for (int fd = open("/dev/zero", O_RDONLY); seconds(CLOCK_THREAD_CPUTIME_ID) < *(double *)length;)
        if (read(fd, zeros, sizeof zeros) < 0) abort();
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    int count = atoi(argv[2]);
    each = atof(argv[3]) / 1e6;
    double length = count * each;
    pthread_t thread;
    long_work(length);
    if (!strcmp(argv[1], "kernel")) {
        pthread_create(&thread, NULL, read_zeros, &length);
        pthread_join(thread, NULL);
    }
    for (int i = 0; i < count && !strcmp(argv[1], "threads"); i++) {
        pthread_create(&thread, NULL, short_work, NULL);
        pthread_join(thread, NULL);
    }
    for (int i = 0; i < count && !strcmp(argv[1], "processes"); i++) {
        if (!fork()) _exit(short_work(NULL) != NULL);
        wait(NULL);
    }
    struct rusage children;
    getrusage(RUSAGE_CHILDREN, &children);
    double own = seconds(CLOCK_THREAD_CPUTIME_ID), others = seconds(CLOCK_PROCESS_CPUTIME_ID) - own;
    others += children.ru_utime.tv_sec + children.ru_utime.tv_usec / 1e6;
    others += children.ru_stime.tv_sec + children.ru_stime.tv_usec / 1e6;
    printf("%f %f\n", own, others);
}
