#include "runtimes/resting.h"

#include <errno.h>

#include "base/bpf_types.h"

#ifdef __aarch64__
#define TARGET_aarch64
#endif
#include "bpf/runtimes/frames.h"
#include "bpf/runtimes/threads.h"

#define DESCRIBED_SLOTS 4096
#define MOST_THREADS 8192
#define MOST_FRAMES (4 * PM_MAX_PYTHON_FRAMES)  // with those that are not kept

struct resting_reader {
    struct walk walk;
    struct other_memory *memory;
    u64 described[DESCRIBED_SLOTS];
    struct pm_description description;
};

static _Thread_local struct resting_reader *current;

static long copy_from_target(void *to, u64 size, u64 address) {
    if (other_memory_read(current->memory, to, size, address) == size)
        return 0;
    memset(to, 0, size);
    return -EFAULT;
}

static long copy_own(void *to, u64 size, const void *from) {
    memcpy(to, from, size);
    return 0;
}

// `message` follows the field in which perf_event would put its size.
static long send_message(void *messages, void *message, u64 size) {
    u64 whole = sizeof(u32) + size;
    if (!buffer_reserve(messages, whole + 2 * sizeof whole))
        return -ENOMEM;
    buffer_add(messages, &whole, sizeof whole);
    buffer_add(messages, (u8 *)message - sizeof(u32), whole);
    buffer_add(messages, &(u64){0}, -whole % sizeof whole);
    return 0;
}

static u64 *described_slot(u64 key) {
    return &current->described[key % DESCRIBED_SLOTS];
}

static struct pm_description *room_for_description(void) {
    return &current->description;
}

struct resting_reader *resting_reader_new(void) {
    return calloc(1, sizeof(struct resting_reader));
}

static u64 take_frames(struct buffer *messages, struct walk *w) {
    w->thread = 0;
    w->stack.is_joined = w->stack.count > 0;
    u64 shortfall = 0;
    for (int i = 0; w->frame && !shortfall; i++)
        shortfall = i < MOST_FRAMES ? take_frame(messages, w) : PM_TOO_DEEP;
    shortfall = shortfall ?: leave_thread(w);
    if (shortfall)
        end_short_run(w);
    return shortfall;
}

// A thread has a state in each interpreter that it runs. Returns any shortfall.
static u64 take_threads(struct buffer *messages, struct walk *w) {
    for (int i = 0; w->thread || w->interpreter; i++) {
        if (i == MOST_THREADS)
            return PM_TOO_MANY_THREADS;
        u64 own = try_next_thread(w);
        u64 shortfall = own ? enter_thread(w, own) : 0;
        if (own && !shortfall && w->frame)
            shortfall = take_frames(messages, w);
        if (shortfall)
            return shortfall;
    }
    return w->faults ? PM_UNREADABLE : 0;
}

void resting_read_python(struct resting_reader *reader, struct other_memory *memory,
                         const struct pm_interpreter *python, uint32_t uid, uint64_t thread_pointer,
                         struct buffer *messages) {
    struct walk *w = &reader->walk;
    current = reader;
    reader->memory = memory;
    w->start = python->start;
    w->build = python->build;
    begin_walk(w, uid, 0, thread_pointer);
    u64 shortfall = w->build.shortfall;
    send_frames(messages, w, shortfall || !w->interpreter ? shortfall : take_threads(messages, w));
}
