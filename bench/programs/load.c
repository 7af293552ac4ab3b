// Does what each line of its input says, and answers with the microseconds that one step took.
//
//   spin SECONDS           arithmetic
//   getppid SECONDS        the cheapest system call
//   storm SECONDS          mmap and munmap of one page
//   churn SECONDS          the same, of random sizes, with 1,000 alive and each written to
//   crowd COUNT            starts programs that wake once a second, and stay until our input ends
//   launch COUNT           runs /bin/true this many times, one after another
//   realloc SECONDS        a buffer that grows a page at a time to 64 MB, and is freed
//   idle COUNT             starts ./idler this many times
//   prefork COUNT MAPPINGS forks workers, which have so many mappings and do nothing
//   fault COUNT RATE       page faults; a rate of 0 is as fast as they come
//   build COUNT            make -j with one job for each CPU
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define BATCH 1000
#define ALIVE 1000
#define FAULT_PAGES 100

extern char **environ;
static size_t page;
static volatile unsigned long seed = 1;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void sleep_until(double time) {
    struct timespec until = {(time_t)time, (long)((time - (double)(time_t)time) * 1e9)};
    if (time > now()) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

static char *map(size_t size) { return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

static void spin(void) { seed = seed * 6364136223846793005ul + 1442695040888963407ul; }
static void call(void) { syscall(SYS_getppid); }
static void storm(void) { munmap(map(page), page); }

static void churn(void) {
    static struct { char *start; size_t size; } alive[ALIVE];
    spin();
    size_t at = (seed >> 33) % ALIVE;
    if (alive[at].start) munmap(alive[at].start, alive[at].size);
    alive[at].size = (1 + (seed >> 60)) * page;
    *(alive[at].start = map(alive[at].size)) = 1;
}

static void grow(void) {
    static char *buffer;
    static size_t size;
    if (size >= 64 << 20) free(buffer), buffer = NULL, size = 0;
    buffer = realloc(buffer, size = size ? size + page : 1 << 20);
    buffer[size - 1] = 1;
}

static double repeat(void (*step)(void), double seconds) {
    double began = now(), steps = 0;
    for (; now() < began + seconds; steps += BATCH)
        for (int i = 0; i < BATCH; i++) step();
    return (now() - began) / steps;
}

static pid_t start(char **words) {
    pid_t pid;
    if (posix_spawnp(&pid, words[0], NULL, NULL, words, environ)) exit(1);
    return pid;
}

static double run(char **words) {
    double began = now();
    int status;
    if (waitpid(start(words), &status, 0) < 0 || status) exit(1);
    return now() - began;
}

static double run_many(double count, char **words) {
    double spent = 0;
    for (int i = 0; i < count; i++) spent += run(words);
    return spent / count;
}

static double prefork(double count, double mappings) {
    char *pages = map((size_t)mappings * page);
    for (size_t i = 0; i < mappings; i += 2) mprotect(pages + i * page, page, PROT_READ);
    for (int i = 0; i < count; i++)
        if (!fork()) pause();
    return 0;
}

static double fault(double count, double rate) {
    char *pages = map(FAULT_PAGES * page);
    double began = now();
    for (double done = 0; done < count; done += FAULT_PAGES) {
        if (rate) sleep_until(began + done / rate);
        for (size_t i = 0; i < FAULT_PAGES; i++) (void)*(volatile char *)&pages[i * page];
        madvise(pages, FAULT_PAGES * page, MADV_DONTNEED);
    }
    return (now() - began) / count;
}

static double obey(const char *word, double one, double other) {
    if (!strcmp(word, "spin")) return repeat(spin, one);
    if (!strcmp(word, "getppid")) return repeat(call, one);
    if (!strcmp(word, "storm")) return repeat(storm, one);
    if (!strcmp(word, "churn")) return repeat(churn, one);
    if (!strcmp(word, "fault")) return fault(one, other);
    if (!strcmp(word, "realloc")) return repeat(grow, one);
    if (!strcmp(word, "launch")) return run_many(one, (char *[]){"/bin/true", NULL});
    if (!strcmp(word, "prefork")) return prefork(one, other);
    if (!strcmp(word, "build")) return run_many(one, (char *[]){"sh", "-c", "exec make -s -B -j$(nproc)", NULL});
    if (!strcmp(word, "idle")) {
        for (int i = 0; i < one; i++) start((char *[]){"./idler", NULL});
        return 0;
    }
    if (strcmp(word, "crowd")) exit(2);
    for (int i = 0; i < one; i++) start((char *[]){"/proc/self/exe", "member", NULL});
    return 0;
}

int main(int argc, char **argv) {
    page = (size_t)getpagesize();
    if (argc > 1 && !strcmp(argv[1], "member"))
        for (prctl(PR_SET_PDEATHSIG, 9);; sleep(1)) repeat(spin, 0.0001);
    for (char line[80], word[16]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        double one = 0, other = 0;
        if (sscanf(line, "%15s %lf %lf", word, &one, &other) < 1) return 2;
        printf("%.6f\n", 1e6 * obey(word, one, other));
    }
    return 0;
}
