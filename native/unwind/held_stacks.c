#include "unwind/held_stacks.h"

#include "base/clock.h"

#define SWEEP_INTERVAL_NS (1000 * MS)
#define CALL_NS (5000 * MS)    // it may wait for the mmap lock
#define FAULT_NS (30000 * MS)  // its handler may write a long report before it aborts

static struct held_stack **place_of(struct held_stacks *held, uint32_t tid, bool is_fault) {
    return &held->places[is_fault ? HELD_CALLS + tid % HELD_FAULTS : tid % HELD_CALLS];
}

static struct held_stack *stack_of(struct held_stacks *held, uint32_t tid, bool is_fault) {
    struct held_stack *stack = *place_of(held, tid, is_fault);
    return stack && stack->sample.tid == tid ? stack : NULL;
}

struct held_stack *held_stack_new(const struct pm_occasion *occasion,
                                  const struct pm_sample *sample, const struct user_state *state) {
    struct user_state kept = *state;
    kept.is_bad_jump = occasion->is_bad_jump;
    if (occasion->depth && occasion->depth < kept.stack_size)
        kept.stack_size = occasion->depth;
    size_t callers_size = sample->depth * sizeof(uint64_t);
    size_t size = sizeof(struct held_stack) + callers_size + kept.stack_size;
    struct held_stack *stack = malloc(size);
    if (!stack)
        return NULL;
    *stack = (struct held_stack){*occasion, *sample, kept, .size = size};
    stack->sample.callers = stack->words;
    stack->state.stack = (uint8_t *)(stack->words + sample->depth);
    if (callers_size)
        memcpy(stack->words, sample->callers, callers_size);
    if (kept.stack_size)
        memcpy(stack->words + sample->depth, state->stack, kept.stack_size);
    return stack;
}

void held_stack_free(struct held_stack *stack) {
    if (!stack)
        return;
    buffer_wipe(&stack->message);
    explicit_bzero(stack, stack->size);  // a stack can hold secrets
    free(stack);
}

static void empty(struct held_stacks *held, struct held_stack **place) {
    held->count -= *place != NULL;
    held_stack_free(*place);
    *place = NULL;
}

static void end(struct held_stacks *held, uint32_t tid, bool is_fault) {
    if (stack_of(held, tid, is_fault))
        empty(held, place_of(held, tid, is_fault));
}

bool held_stacks_add(struct held_stacks *held, const struct pm_occasion *occasion,
                     const struct pm_sample *sample, const struct user_state *state) {
    bool is_fault = occasion->call == PM_CALL_HANDLED_FAULT;
    if (!is_fault && occasion->call != PM_CALL_CRASH) {
        uint32_t *holder = &held->holders[occasion->slot % PM_STACK_SLOTS];
        end(held, *holder, false);
        *holder = sample->tid;
    }
    struct held_stack **place = place_of(held, sample->tid, is_fault);
    empty(held, place);
    *place = held_stack_new(occasion, sample, state);
    held->count += *place != NULL;
    return *place;
}

struct held_stack *held_stack_at(struct held_stacks *held, uint32_t tid, uint64_t time_ns) {
    for (int is_fault = 0; is_fault < 2; is_fault++) {
        struct held_stack *stack = stack_of(held, tid, is_fault);
        if (stack && stack->sample.time_ns == time_ns)
            return stack;
    }
    return NULL;
}

static bool is_its_work(const struct pm_occasion *occasion, const struct pm_entry *entry) {
    uint8_t call = occasion->call;
    switch (entry->kind) {
    case PM_MMAP:
        if (call == PM_CALL_MPROTECT)
            return entry->values[PM_START] < occasion->end &&
                   entry->values[PM_END] > occasion->start;
        return call == PM_CALL_MMAP || call == PM_CALL_BRK || call == PM_CALL_SHMAT;
    case PM_UNMAPPED:  // an mremap clears its target as an mmap does
        return entry->flags == call || (call == PM_CALL_MREMAP && entry->flags == PM_CALL_MMAP);
    case PM_IMPLICIT_UNMAP:
        return entry->flags == call && entry->values[PM_START] < entry->values[PM_END];
    case PM_MOVED:
        return call == PM_CALL_MREMAP;
    case PM_DETACHED:
        return call == PM_CALL_SHMDT;
    case PM_CRASHED:
        return call == PM_CALL_CRASH;
    default:
        return false;
    }
}

static bool is_handled_fault(const struct pm_entry *entry) {
    return entry->kind == PM_CRASHED && entry->flags & PM_CRASHED_HANDLED;
}

struct held_stack *held_stack_for(struct held_stacks *held, const struct pm_entry *entry) {
    struct held_stack *stack = stack_of(held, entry->tid, is_handled_fault(entry));
    if (stack && is_handled_fault(entry))
        return stack->occasion.time_ns == entry->values[PM_CRASHED_NS] ? stack : NULL;
    return stack && is_its_work(&stack->occasion, entry) ? stack : NULL;
}

// Whether its call can make no further change.
static bool is_last(const struct pm_occasion *occasion, const struct pm_entry *entry) {
    if (occasion->call == PM_CALL_MPROTECT)
        return entry->values[PM_END] >= occasion->end;
    if (entry->kind == PM_UNMAPPED)
        return occasion->call == PM_CALL_MUNMAP || occasion->call == PM_CALL_BRK;
    return true;
}

void held_stacks_pass(struct held_stacks *held, const struct pm_entry *entry) {
    if (!held->count)
        return;
    bool is_over = entry->kind == PM_EXIT || entry->kind == PM_EXEC;
    if (is_over)
        end(held, entry->tid, true);
    const struct held_stack *stack = is_handled_fault(entry) ? NULL : held_stack_for(held, entry);
    if (is_over || entry->kind == PM_STACKLESS || (stack && is_last(&stack->occasion, entry)))
        end(held, entry->tid, false);
}

void held_stacks_sweep(struct held_stacks *held, uint64_t time_ns) {
    if (!held->count || time_ns < held->swept_ns + SWEEP_INTERVAL_NS)
        return;
    held->swept_ns = time_ns;
    for (size_t i = 0; i < HELD_CALLS + HELD_FAULTS; i++) {
        uint64_t longest_ns = i < HELD_CALLS ? CALL_NS : FAULT_NS;
        if (held->places[i] && held->places[i]->sample.time_ns + longest_ns < time_ns)
            empty(held, &held->places[i]);
    }
}

void held_stacks_end_calls(struct held_stacks *held) {
    for (size_t i = 0; i < HELD_CALLS; i++)
        empty(held, &held->places[i]);
}

void held_stacks_deinit(struct held_stacks *held) {
    for (size_t i = 0; i < HELD_CALLS + HELD_FAULTS; i++)
        empty(held, &held->places[i]);
}
