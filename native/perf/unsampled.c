#include "perf/unsampled.h"

struct balance {
    struct on_cpu latest;
    int64_t ns;  // time on a CPU, less the periods of its samples
};

static size_t cpu_count(const struct unsampled *unsampled) {
    return unsampled->running.size / sizeof(struct on_cpu);
}

// Returns who has a CPU, or NULL for want of memory. The tid is 0 unless it is a recorded thread.
static struct on_cpu *running_on(struct unsampled *unsampled, uint32_t cpu) {
    while (cpu_count(unsampled) <= cpu && !unsampled->running.failed)
        buffer_add(&unsampled->running, &(struct on_cpu){0}, sizeof(struct on_cpu));
    return unsampled->running.failed ? NULL : (struct on_cpu *)unsampled->running.bytes + cpu;
}

// Adds to a thread's balance, and returns it, or NULL for want of memory.
static struct balance *add_time(struct unsampled *unsampled, struct on_cpu thread, int64_t ns) {
    uint32_t key[] = {thread.pid, thread.tid};
    uint32_t number = intern_fixed(&unsampled->threads, key, sizeof key);
    if (number * sizeof(struct balance) >= unsampled->balances.size)
        buffer_add(&unsampled->balances, &(struct balance){0}, sizeof(struct balance));
    if (unsampled->threads.failed || unsampled->balances.failed)
        return NULL;
    struct balance *balance = (struct balance *)unsampled->balances.bytes + number;
    balance->latest = thread;
    balance->ns += ns;
    return balance;
}

// Charges a thread for its time since its last record on this CPU. Returns whether it had the CPU.
static bool advance(struct unsampled *unsampled, struct on_cpu thread) {
    struct on_cpu *running = unsampled->is_on ? running_on(unsampled, thread.cpu) : NULL;
    if (!running)
        return false;
    bool was_running = running->tid == thread.tid;
    if (was_running)
        add_time(unsampled, thread, (int64_t)(thread.time_ns - running->time_ns));
    *running = thread;
    return was_running;
}

// A switch between parent and child may swap their events, and with them a period that has nearly
// run out. So some threads are sampled for more than they ran, and that is set against the others.
static void make_record(struct unsampled *unsampled, struct on_cpu thread, int64_t ns) {
    ns -= unsampled->debt_ns;
    unsampled->debt_ns = ns < 0 ? -ns : 0;
    if (ns <= 0)
        return;
    struct pm_sample record = {
        .time_ns = thread.time_ns,
        .period = (uint64_t)ns,
        .ip = (uint64_t)PM_UNSAMPLED,
        .pid = thread.pid,
        .tid = thread.tid,
        .cpu = thread.cpu,
        .event = unsampled->event,
    };
    buffer_add(&unsampled->records, &record, sizeof record);
}

void unsampled_see_running(struct unsampled *unsampled, struct on_cpu thread) {
    advance(unsampled, thread);
}

void unsampled_see_switch_out(struct unsampled *unsampled, struct on_cpu thread) {
    advance(unsampled, thread);
    unsampled_forget_cpu(unsampled, thread.cpu);
}

void unsampled_see_exit(struct unsampled *unsampled, struct on_cpu thread) {
    if (!unsampled->is_on)
        return;
    unsampled_see_switch_out(unsampled, thread);
    struct balance *balance = add_time(unsampled, thread, 0);
    if (!balance)
        return;
    thread.time_ns--;  // while the thread still had its name
    make_record(unsampled, thread, balance->ns);
    balance->ns = 0;
}

void unsampled_see_sample(struct unsampled *unsampled, const struct pm_sample *sample) {
    struct on_cpu thread = {sample->cpu, sample->pid, sample->tid, sample->time_ns};
    if (advance(unsampled, thread))
        add_time(unsampled, thread, -(int64_t)sample->period);
}

void unsampled_forget_cpu(struct unsampled *unsampled, uint32_t cpu) {
    if (cpu < cpu_count(unsampled))
        running_on(unsampled, cpu)->tid = 0;
}

void unsampled_flush(struct unsampled *unsampled, uint64_t time_ns, bool is_last) {
    for (uint32_t cpu = 0; cpu < cpu_count(unsampled); cpu++) {
        struct on_cpu thread = ((struct on_cpu *)unsampled->running.bytes)[cpu];
        thread.time_ns = time_ns;
        if (thread.tid)
            advance(unsampled, thread);
    }
    struct buffer old = unsampled->balances;
    unsampled->balances = (struct buffer){0};
    intern_clear(&unsampled->threads);
    int64_t kept_ns = is_last ? 0 : (int64_t)unsampled->period_ns;
    for (size_t i = 0; i < old.size / sizeof(struct balance); i++) {
        struct balance balance = ((struct balance *)old.bytes)[i];
        if (balance.ns > 2 * kept_ns) {
            make_record(unsampled, balance.latest, balance.ns - kept_ns);
            balance.ns = kept_ns;
        }
        if (balance.ns)
            add_time(unsampled, balance.latest, balance.ns);
    }
    buffer_deinit(&old);
    unsampled->flushed_ns = time_ns;
}

void unsampled_deinit(struct unsampled *unsampled) {
    buffer_deinit(&unsampled->running);
    intern_deinit(&unsampled->threads);
    buffer_deinit(&unsampled->balances);
    buffer_deinit(&unsampled->records);
}
