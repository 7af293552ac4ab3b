// Passes Python's calls about waits that go on to the stage of waits, under the drain's lock.
#include "drain/state.h"
#include "waits/scan.h"

void pm_drain_take_waits(struct pm_drain *drain, const struct pm_scheduler *scheduler,
                         uint64_t price_ns) {
    pthread_mutex_lock(&drain->lock);
    drain->sink.waits.scheduler = *scheduler;
    drain->sink.switches.price_ns = price_ns;
    pthread_mutex_unlock(&drain->lock);
}

size_t pm_drain_code_of(struct pm_drain *drain, uint32_t pid, struct pm_code *to, size_t room) {
    pthread_mutex_lock(&drain->lock);
    const struct code_map *map = code_maps_so_far(&drain->sink.unwinder.maps, pid);
    size_t count = map ? map->ranges.size / sizeof(struct code_range) : 0;
    for (size_t i = 0; i < count && i < room; i++)
        to[i] = ((const struct code_range *)map->ranges.bytes)[i].code;
    pthread_mutex_unlock(&drain->lock);
    return count;
}

// Takes the descriptions of code among a scan's messages, and copies that of the frames.
static void take_messages(struct sink *sink, const struct buffer *messages, struct buffer *frames) {
    for (size_t at = 0; at < messages->size;) {
        uint64_t size = *(const uint64_t *)(messages->bytes + at);
        at += sizeof size;
        sink->counts.malformed +=
            !python_take_message(&sink->runtimes.python, messages->bytes + at, size, frames);
        at += size + -size % sizeof size;
    }
}

uint64_t pm_drain_add_resting(struct pm_drain *drain, struct pm_scan *scan,
                              const struct pm_resting *resting) {
    scan_read(scan, resting);
    struct held_stack stack = {
        .sample = {.ip = scan->chain[0],
                   .callers = scan->chain + 1,
                   .depth = scan->chain_size - 1,
                   .pid = resting->pid,
                   .tid = resting->tid,
                   .cpu = resting->cpu},
        .state = scan->state,
    };
    struct wait_stage *stage = &drain->sink.waits;
    struct pm_waiter waiter;
    pthread_mutex_lock(&drain->lock);
    take_messages(&drain->sink, &scan->messages, &stack.message);
    // Under the lock, so that the end of the wait can only be taken after this piece.
    if (resting->kernel_depth <= PM_KERNEL_DEPTH && scan_confirm(scan, resting, &waiter)) {
        waits_release(stage, resting->tid);
        waits_add_kernel_frames(stage, &stack.sample, resting->kernel, resting->kernel_depth);
        waiter.state =
            waits_true_state(stage, waiter.state, resting->kernel, resting->kernel_depth);
        struct waiting_thread *thread = waits_find_or_add(stage, resting->pid, resting->tid);
        if (thread)
            waits_store_piece(stage, thread, &waiter, drain->horizon_ns, &stack);
    }
    uint64_t waiting_bytes = drain->sink.unwinder.waiting_bytes;
    if (unwinder_batch_due_ns(&drain->sink.unwinder) <= drain->horizon_ns)
        eventfd_write(drain->asking_fd, 1);
    pthread_mutex_unlock(&drain->lock);
    buffer_deinit(&stack.message);
    return waiting_bytes;
}

void pm_drain_assume_wait(struct pm_drain *drain, uint32_t pid, uint32_t tid, uint8_t state,
                          uint64_t since_ns) {
    pthread_mutex_lock(&drain->lock);
    switches_assume_wait(&drain->sink.waits, (struct on_cpu){0, pid, tid, since_ns}, state);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_store_waits(struct pm_drain *drain, uint64_t shortest_ns) {
    drain_lock_at_present(drain);
    switches_store_pieces(&drain->sink.waits, shortest_ns, drain->horizon_ns);
    pthread_mutex_unlock(&drain->lock);
}
