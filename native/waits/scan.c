#include "waits/scan.h"

#include "perf/api.h"
#include "unwind/host.h"

struct pm_scan *pm_scan_new(int places_fd) {
    struct pm_scan *scan = calloc(1, sizeof *scan);
    if (!scan || !(scan->reader = resting_reader_new())) {
        free(scan);
        return NULL;
    }
    scan->places_fd = places_fd;
    pm_scan_enter(scan, -1, -1, 0, NULL);
    return scan;
}

void pm_scan_free(struct pm_scan *scan) {
    buffer_deinit(&scan->messages);
    free(scan->reader);
    // A stack can hold secrets. Pages that were never touched stay so.
    explicit_bzero(scan->stack, sizeof scan->stack);
    for (size_t i = 0; i < MEMORY_CHUNKS; i++)
        if (scan->memory.tags[i].turn)
            explicit_bzero(scan->memory.chunks[i], MEMORY_CHUNK);
    free(scan);
}

void pm_scan_enter(struct pm_scan *scan, int memory_fd, int pagemap_fd, uint32_t stack_bytes,
                   const struct pm_interpreter *python) {
    other_memory_turn(&scan->memory, memory_fd, pagemap_fd);
    scan->stack_bytes = stack_bytes < LARGEST_COPY ? stack_bytes : LARGEST_COPY;
    scan->has_python = python;
    if (python)
        scan->python = *python;
}

static void follow_frame_pointers(struct pm_scan *scan, struct machine machine) {
    uint64_t at = scan->state.registers[machine.fp], floor = scan->state.registers[machine.sp];
    uint64_t record[2];
    while (scan->chain_size <= CHAIN_DEPTH && at >= floor &&
           other_memory_read(&scan->memory, record, sizeof record, at) == sizeof record) {
        scan->chain[scan->chain_size++] = record[1] & machine.address_mask;
        floor = at + 1;
        at = record[0];
    }
}

void scan_read(struct pm_scan *scan, const struct pm_resting *resting) {
    struct machine machine = host_machine();
    struct user_state *state = &scan->state;
    *state = (struct user_state){.is_present = true, .stack = scan->stack};
    state->is_chain_only = !take_saved_registers(state->registers, resting->registers);
    scan->chain[0] = state->registers[PC];
    scan->chain_size = 1;
    buffer_clear(&scan->messages);
    if (state->is_chain_only)
        return;
    follow_frame_pointers(scan, machine);
    uint32_t room = scan->stack_bytes;
    uint32_t size = resting->depth && resting->depth < room ? resting->depth : room;
    state->stack_size =
        other_memory_read(&scan->memory, scan->stack, size, state->registers[machine.sp]);
    state->is_cut = state->stack_size == room;
    if (scan->has_python)
        resting_read_python(scan->reader, &scan->memory, &scan->python, resting->uid,
                            resting->thread_pointer, &scan->messages);
}

bool scan_confirm(const struct pm_scan *scan, const struct pm_resting *resting,
                  struct pm_waiter *waiter) {
    struct pm_place place;
    if (pm_bpf_look_up(scan->places_fd, &resting->place, &place))
        return false;
    *waiter = place.waiter;
    return waiter->since_ns == resting->since_ns && waiter->is_listed;
}
