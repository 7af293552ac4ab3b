// Runs every kind of thread that enters the C at once, for ThreadSanitizer to watch. At the end it
// checks that each has done its work, and that every sample is stored.
#include "base/clock.h"
#include "fake_rings.h"
#include "jit/api.h"
#include "unwind/host.h"

#define SAMPLES 3000
#define TURNS 20
#define PID 5  // as publish_mmap has it
#define CODE 0x40000000
#define UNWOUND_EVENT 8

static struct pm_map_watcher *watcher;
static int folder_fd, map_fd, watched_folder;
static bool is_over;
static uint64_t turns, rules_told, observations;

static bool goes_on(void) {
    usleep(500);
    return !__atomic_load_n(&is_over, __ATOMIC_RELAXED);
}

static void count(uint64_t *counter, uint64_t more) {
    __atomic_fetch_add(counter, more, __ATOMIC_RELAXED);
}

static uint64_t counted(const uint64_t *counter) {
    return __atomic_load_n(counter, __ATOMIC_RELAXED);
}

// Each is at a pc of its own, so that it waits for a rule.
static bool publish_sample_with_registers(uint64_t number) {
    uint64_t pc = CODE + 4 * number;
    uint64_t words[64] = {0,        UNWOUND_EVENT,          pc, PID | (uint64_t)PID << 32,
                          now_ns(), PERF_SAMPLE_REGS_ABI_64};
    size_t size = 6;
    for (int i = 0; i < __builtin_popcountll(SAMPLED_REGISTERS); i++)
        words[size++] = pc;
    words[size++] = 0;  // the size of the stack's copy
    return publish(1, PERF_RECORD_SAMPLE, PERF_RECORD_MISC_USER, words, size);
}

static void *answer_rules(void *unused) {
    while (goes_on()) {
        struct pm_rule_request request;
        struct rule rule = {.kind = RULE_OUTERMOST};
        while (pm_drain_take_requests(drain, &request, 1)) {
            if (request.binary == PM_UNSOUGHT)
                pm_drain_tell_binary(drain, &request, PM_FIRST_BINARY);
            else
                pm_drain_tell_rules(drain, &request, 1, (const uint8_t *)&rule, rule_size(&rule));
            count(&rules_told, 1);
        }
    }
    return unused;
}

// As the tracker's thread does.
static void *turn_to_new_files(void *unused) {
    while (goes_on()) {
        assert(!pm_drain_add_procfs_record(drain, (const uint8_t *)"[]", 2, true));
        pm_drain_take_unknown_pids(drain, &(uint32_t){0}, 1);
        int old_samples_fd = samples_fd;
        int old_journal_fd = journal_fd;
        samples_fd = memfd_create("samples", 0);
        journal_fd = memfd_create("journal", 0);
        struct pm_progress last;
        pm_drain_flush(drain, &(struct pm_files){samples_fd, journal_fd, -1, -1}, &last);
        assert(last.sample_bytes == (uint64_t)lseek(old_samples_fd, 0, SEEK_END));
        assert(last.journal_bytes == (uint64_t)lseek(old_journal_fd, 0, SEEK_END));
        close(old_samples_fd);
        close(old_journal_fd);
        count(&turns, 1);
        usleep(30000);  // long enough for the drain to queue a block of its own accord
    }
    return unused;
}

static void *flush_in_place(void *unused) {
    while (goes_on()) {
        if (counted(&turns) % 2)
            pm_drain_flush(drain, NULL, &(struct pm_progress){0});
    }
    return unused;
}

// As a client's thread and a supervisor do.
static void *read_progress(void *unused) {
    uint64_t drained = 0;
    while (goes_on()) {
        struct pm_progress now;
        pm_drain_progress(drain, &now);
        assert(now.samples + now.waiting_samples >= drained);
        drained = now.samples + now.waiting_samples;
        uint64_t heartbeats[] = {pm_drain_busy_since_ns(drain), pm_drain_writing_since_ns(drain),
                                 pm_map_watcher_busy_since_ns(watcher)};
        for (size_t i = 0; i < sizeof heartbeats / sizeof *heartbeats; i++)
            assert(heartbeats[i] <= now_ns());
    }
    return unused;
}

static void *run_watcher(void *unused) {
    pm_map_watcher_run(watcher);
    return unused;
}

// As the JIT watch does.
static void *watch_generated_code(void *unused) {
    static uint8_t notices[2 << 20];
    while (goes_on()) {
        assert(!pm_drain_spot(drain, PID, 1, true));
        pm_drain_glance(drain);
        for (int channel = 0; channel < PM_CHANNELS; channel++)
            pm_drain_take_notices(drain, channel, notices, sizeof notices);
        int watched = pm_map_watcher_add_map(watcher, watched_folder, 1);
        assert(watched >= 0 && write(map_fd, "0 1 f\n", 6) == 6);
        pm_map_watcher_look(watcher, false);
        struct pm_size_observation taken[16];
        count(&observations, pm_map_watcher_take(watcher, taken, 16));
        pm_map_watcher_drop(watcher, watched);
    }
    pm_map_watcher_look(watcher, true);
    return unused;
}

// Usage: all_threads FOLDER
int main(int argc, char **argv) {
    assert(argc == 2);
    set_up();
    pm_drain_allow_idle(drain);
    pm_drain_unwind(drain, eventfd(0, 0), eventfd(0, 0), true);
    assert(!pm_drain_add_event(drain, UNWOUND_EVENT, 1, 1, PM_STACK, 0));
    struct pm_code code = {.start = CODE, .end = 2ull * CODE, .inode = 7};
    pm_drain_lay_code(drain, PID, 1, &code, 1, true);

    folder_fd = open(argv[1], O_PATH);
    map_fd = openat(folder_fd, "perf-1.map", O_CREAT | O_WRONLY, 0600);
    watcher = pm_map_watcher_new(eventfd(0, 0), 0);
    watched_folder = pm_map_watcher_add_folder(watcher, folder_fd);

    pthread_t own[] = {start(run_drain), start(run_writer), start(run_watcher)};
    pthread_t callers[] = {start(answer_rules), start(turn_to_new_files), start(flush_in_place),
                           start(read_progress), start(watch_generated_code)};
    uint64_t sent = 0;
    while (sent < SAMPLES || counted(&turns) < TURNS || !counted(&observations)) {
        sent += publish_sample(0, 7, now_ns());
        sent += publish_sample_with_registers(sent);
        publish_mmap(now_ns(), "/lib");
        usleep(200);
    }
    __atomic_store_n(&is_over, true, __ATOMIC_RELAXED);
    for (size_t i = 0; i < sizeof callers / sizeof *callers; i++)
        pthread_join(callers[i], NULL);
    pm_drain_stop(drain);
    for (size_t i = 0; i < sizeof own / sizeof *own; i++)
        pthread_join(own[i], NULL);

    flush();
    assert(progress.samples == sent && !progress.unstored && !progress.malformed);
    assert(progress.map_events && progress.stacks.complete && rules_told);
    pm_drain_free(drain);
    pm_map_watcher_free(watcher);
    return puts("ok") < 0;
}
