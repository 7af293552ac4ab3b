// Runs a program, and appends its name and its CPU seconds to the file `times`.
// Usage: timed PROGRAM [ARGUMENT ...]
#include <libgen.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static double seconds(struct timeval time) { return (double)time.tv_sec + (double)time.tv_usec / 1e6; }

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    pid_t child = vfork();
    if (!child) execvp(argv[1], argv + 1), _exit(127);
    int status;
    struct rusage usage;
    wait4(child, &status, 0, &usage);
    FILE *times = fopen("times", "a");
    fprintf(times, "%s %f\n", basename(argv[1]), seconds(usage.ru_utime) + seconds(usage.ru_stime));
    return fclose(times) || status;
}
