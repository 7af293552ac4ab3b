// Waits in known ways, and says for how long by its own clocks. Usage: waiter SCENE [NUMBER]
//
// It prints its pid, and begins when it has read a line. For each function that is timed it prints
// "off FUNCTION TID NS", and for each thread "life TID NS". It then prints "done".
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MS 1000000L
#define OWN __attribute__((noipa))

static long number;
static volatile long sink;
static pthread_mutex_t first = PTHREAD_MUTEX_INITIALIZER, second = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t barrier;
static int there[2], back[2];

static long clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000 * MS + now.tv_nsec;
}

static long off_ns(void) {
    return clock_ns(CLOCK_MONOTONIC) - clock_ns(CLOCK_THREAD_CPUTIME_ID);
}

#define TIMED(total, call) (total -= off_ns(), call, total += off_ns())
#define TELL(function, total) printf("off %s %d %ld\n", #function, gettid(), total)

static void rest(long ns) {
    nanosleep(&(struct timespec){ns / (1000 * MS), ns % (1000 * MS)}, NULL);
}

static void spin(long ns) {
    for (long end = clock_ns(CLOCK_THREAD_CPUTIME_ID) + ns;
         clock_ns(CLOCK_THREAD_CPUTIME_ID) < end;)
        for (int i = 0; i < 1000; i++)
            sink++;
}

// Each does something after its call, which is therefore no tail call.
OWN void long_sleep(void) {
    rest(1000 * MS), sink++;
}
OWN void longer_nap(void) {
    rest(500000), sink++;
}
OWN void shorter_nap(void) {
    rest(250000), sink++;
}
OWN void stall(void) {
    rest(200 * MS), sink++;
}
OWN void take_lock(void) {
    pthread_mutex_lock(&first), sink++;
}
OWN void take_other_lock(void) {
    pthread_mutex_lock(&second), sink++;
}
OWN void give_lock(void) {
    pthread_mutex_unlock(&first), sink++;
}
OWN void read_pipe(int fd) {
    sink += read(fd, &(char){0}, 1);
}
OWN void write_pipe(int fd) {
    sink += write(fd, "x", 1);
}
OWN void compute(long ns) {
    spin(ns), sink++;
}
OWN void wait_for_all(void) {
    pthread_barrier_wait(&barrier), sink++;
}
OWN void idle_in_pool(void) {
    pause(), sink++;
}
OWN void write_disk(int fd) {
    static char block[1 << 18];
    sink += pwrite(fd, block, sizeof block, 0) + fsync(fd);
}

static void sleeper(void) {
    long total = 0;
    TIMED(total, long_sleep());
    TELL(long_sleep, total);
}

static void napper(void) {
    long longer = 0, shorter = 0;
    for (int i = 0; i < 3000; i++)
        TIMED(longer, longer_nap()), TIMED(shorter, shorter_nap());
    TELL(longer_nap, longer), TELL(shorter_nap, shorter);
}

static void holder(void) {
    for (int i = 0; i < 20; i++) {
        pthread_mutex_lock(&first);
        pthread_barrier_wait(&barrier);
        compute(20 * MS), rest(30 * MS);
        give_lock();
        pthread_barrier_wait(&barrier);
    }
}

static void contender(void) {
    long total = 0;
    for (int i = 0; i < 20; i++) {
        pthread_barrier_wait(&barrier);
        TIMED(total, take_lock());
        pthread_mutex_unlock(&first);
        pthread_barrier_wait(&barrier);
    }
    TELL(take_lock, total);
}

static void writer(void) {
    for (int i = 0; i < 50; i++)
        rest(20 * MS), write_pipe(there[1]);
}

static void reader(void) {
    long total = 0;
    for (int i = 0; i < 50; i++)
        TIMED(total, read_pipe(there[0]));
    TELL(read_pipe, total);
}

static void saver(void) {
    long total = 0;
    int fd = open(".", O_TMPFILE | O_WRONLY, 0600);
    for (int i = 0; total < 1000 * MS && i < 10000; i++)
        TIMED(total, write_disk(fd));
    TELL(write_disk, total);
}

static void burner(void) {
    long total = 0;
    TIMED(total, compute(400 * MS));
    TELL(compute, total);
}

static void pinger(void) {
    long total = 0, stalled = 0, trips = 0, start = clock_ns(CLOCK_MONOTONIC);
    for (; clock_ns(CLOCK_MONOTONIC) < start + number * MS; trips += 100) {
        total -= off_ns();
        for (int i = 0; i < 100; i++)
            write_pipe(there[1]), read_pipe(back[0]);
        total += off_ns();
    }
    printf("trip %ld\n", (clock_ns(CLOCK_MONOTONIC) - start) / trips);
    TIMED(stalled, stall());
    TELL(read_pipe, total), TELL(stall, stalled);
    close(there[1]);
}

static void ponger(void) {
    while (read(there[0], &(char){0}, 1) == 1)
        write_pipe(back[1]);
}

static void dozer(void) {
    long total = 0, stalled = 0;
    for (int i = 0; i < 600; i++)
        TIMED(total, rest(5 * MS));
    TIMED(stalled, stall());
    TELL(rest, total), TELL(stall, stalled);
}

static void staller(void) {
    long total = 0;
    rest(gettid() % 1000 * MS);
    TIMED(total, stall());
    TELL(stall, total);
}

static void one_of_a_herd(void) {
    long total = 0;
    TIMED(total, wait_for_all());
    TELL(wait_for_all, total);
}

static void one_way(void) {
    take_lock(), pthread_barrier_wait(&barrier), take_other_lock();
}
static void other_way(void) {
    take_other_lock(), pthread_barrier_wait(&barrier), take_lock();
}
static void idler(void) {
    idle_in_pool();
}

struct role {
    const char *name;
    void (*play)(void);
    pthread_t thread;
    long born_ns;
};
#define ROLE(name) \
    { #name, name }

static void *play(void *argument) {
    struct role *role = argument;
    pthread_setname_np(pthread_self(), role->name);
    role->play();
    printf("life %d %ld\n", gettid(), clock_ns(CLOCK_MONOTONIC) - role->born_ns);
    return NULL;
}

static void begin(struct role *role) {
    role->born_ns = clock_ns(CLOCK_MONOTONIC);
    pthread_create(&role->thread, NULL, play, role);
}

static const struct {
    const char *name;
    struct role roles[2];
} scenes[] = {
    {"sleep", {ROLE(sleeper)}},
    {"naps", {ROLE(napper)}},
    {"lock", {ROLE(holder), ROLE(contender)}},
    {"pipe", {ROLE(writer), ROLE(reader)}},
    {"disk", {ROLE(saver)}},
    {"burn", {ROLE(burner)}},
    {"ping-pong", {ROLE(pinger), ROLE(ponger)}},  // for NUMBER ms
    {"crowd", {ROLE(dozer)}},                     // of NUMBER
    {"stalls", {ROLE(staller)}},                  // likewise
    {"herd", {ROLE(one_of_a_herd)}},              // likewise, which one call wakes
    {"pool", {ROLE(sleeper)}},                    // beside NUMBER that are idle from the start
    {"deadlock", {ROLE(one_way), ROLE(other_way)}},
};

int main(int count, char **arguments) {
    static struct role roles[4096];
    static struct role idle = ROLE(idler);
    const char *name = arguments[1];
    number = count > 2 ? atol(arguments[2]) : 1;
    setlinebuf(stdout);
    int is_herd = !strcmp(name, "herd");
    pthread_barrier_init(&barrier, NULL, is_herd ? number + 1 : 2);
    if (pipe(there) || pipe(back))
        return 1;
    for (int i = 0; !strcmp(name, "pool") && i < number; i++)
        begin(&idle);
    printf("%d\n", getpid());
    while ((count = getchar()) != EOF && count != '\n')
        continue;

    count = 0;
    int is_many = is_herd || !strcmp(name, "crowd") || !strcmp(name, "stalls");
    for (size_t i = 0; i < sizeof scenes / sizeof *scenes; i++) {
        long copies = strcmp(name, scenes[i].name) ? 0 : is_many ? number : 1;
        for (; copies; copies--)
            for (int j = 0; j < 2 && scenes[i].roles[j].name; j++)
                roles[count++] = scenes[i].roles[j];
    }
    for (int i = 0; i < count; i++)
        begin(&roles[i]);
    if (is_herd)
        rest(500 * MS), wait_for_all();
    for (int i = 0; i < count; i++)
        pthread_join(roles[i].thread, NULL);
    puts("done");
    while (getchar() != EOF)
        continue;
}
