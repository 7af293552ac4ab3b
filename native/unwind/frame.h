// A walk in progress, for those that take its steps: walk.c, and whatever crosses a runtime's
// frames.
#pragma once

#include "unwind/walk.h"

#define LARGEST_STACK (64ull << 20)

// A step gives one of these, or an ending.
enum { AWAITED = 0, STEPPED = 1 };

struct frame {
    uint64_t values[CFA + 1], known;  // the second has a bit for each
    uint64_t floor;                   // the stack pointer, or the least that it can be
    // 0 within the copy. Beyond it, how the stack ends if the kernel's chain will not serve.
    int beyond;
    uint32_t link;  // how much of that chain has been used
    bool is_exact;  // its pc is no return address
    // The generated code that this frame called, if it was crossed by its frame pointer and not
    // read.
    uint64_t unread_pc;
    bool is_unread_exact;
};

struct walk {
    const struct guide *guide;
    const struct user_state *state;
    struct frame frame;
    uint32_t depth;
    bool tries_small_frames;
    uint32_t tried_at;  // the depth at which it first took one
};

static inline bool knows(const struct frame *frame, unsigned reg) {
    return frame->known >> reg & 1;
}

static inline void set(struct frame *frame, unsigned reg, uint64_t value) {
    frame->values[reg] = value;
    frame->known |= 1ull << reg;
}

static inline bool load(const struct walk *w, uint64_t address, uint64_t *value) {
    uint64_t at = address - w->state->registers[w->guide->machine.sp];
    uint64_t size = w->state->stack_size;
    if (at >= size || size - at < sizeof *value)
        return false;
    memcpy(value, w->state->stack + at, sizeof *value);
    return true;
}

// Why an address is not in the copy.
static inline int ending_at(const struct walk *w, uint64_t address) {
    bool is_above = address - w->state->registers[w->guide->machine.sp] < LARGEST_STACK;
    return is_above && w->state->is_cut ? PM_ENDS_DEEPER : PM_ENDS_UNCOPIED;
}

static inline int return_to(struct walk *w, uint64_t address) {
    set(&w->frame, PC, address & w->guide->machine.address_mask);
    w->frame.is_exact = false;
    w->frame.unread_pc = 0;
    return STEPPED;
}

int step_by_frame_pointer(struct walk *w);
// Crosses generated code of which nothing is known but its instructions.
int step_without_table(struct walk *w);
