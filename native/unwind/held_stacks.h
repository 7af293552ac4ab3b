// Holds the stack with which a thread began a call, until the changes that the call made are
// reported. Likewise that of a signal, until a crash is. All zeros holds none.
#pragma once

#include "format/api.h"
#include "unwind/walk.h"

struct held_stack {
    struct pm_occasion occasion;
    struct pm_sample sample;
    struct user_state state;
    struct buffer message;  // of its runtime's frames. The owner fills this
    uint64_t served_ns;     // the time of the first change that it was given to. Likewise
    size_t size;
    uint64_t words[];  // the sample's callers, and then the copy of the stack
};

// Copies a stack, as deep as its occasion says that it is. Returns NULL for want of memory.
struct held_stack *held_stack_new(const struct pm_occasion *occasion,
                                  const struct pm_sample *sample, const struct user_state *state);
void held_stack_free(struct held_stack *stack);

enum { HELD_CALLS = 1024, HELD_FAULTS = 256 };

struct held_stacks {
    // By tid. A stack ends any other in its place. Those of handled faults come last.
    struct held_stack *places[HELD_CALLS + HELD_FAULTS];
    uint32_t holders[PM_STACK_SLOTS];  // as the probe has them, but by our tids
    uint32_t count;
    uint64_t swept_ns;
};

// Holds a copy of a stack. Returns false if there is no memory for it.
bool held_stacks_add(struct held_stacks *held, const struct pm_occasion *occasion,
                     const struct pm_sample *sample, const struct user_state *state);
// Returns the stack that a thread had at a time, or NULL.
struct held_stack *held_stack_at(struct held_stacks *held, uint32_t tid, uint64_t time_ns);
// Returns the stack that a journal entry is to have, or NULL.
struct held_stack *held_stack_for(struct held_stacks *held, const struct pm_entry *entry);
// Ends whatever an entry shows to have served.
void held_stacks_pass(struct held_stacks *held, const struct pm_entry *entry);
// Ends those that have been held for too long.
void held_stacks_sweep(struct held_stacks *held, uint64_t time_ns);
// Ends those of calls, since map events have been lost, and with them perhaps a PM_STACKLESS.
void held_stacks_end_calls(struct held_stacks *held);
void held_stacks_deinit(struct held_stacks *held);
