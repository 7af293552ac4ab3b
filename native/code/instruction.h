// What one machine instruction does to the flow of control, and to the registers that make a frame.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum frame_register { STACK_POINTER, FRAME_POINTER, LINK_REGISTER, OTHER_REGISTER };

enum flow {
    FLOW_STOPS,  // a trap, or bytes that are no instruction
    FLOW_GOES_ON,
    FLOW_CALLS,
    FLOW_BRANCHES,  // on a condition
    FLOW_JUMPS,
    FLOW_JUMPS_INDIRECTLY,
    FLOW_RETURNS,
};

enum effect_kind {
    ASSIGNS,  // reg = base + offset, which is not known if base is OTHER_REGISTER
    LOADS,    // reg = [base + offset]
    STORES,   // [base + offset] = reg
};

struct effect {
    enum effect_kind kind;
    enum frame_register reg, base;
    int64_t offset;
};

enum { MAX_EFFECTS = 4 };

struct instruction {
    enum flow flow;
    unsigned size, effect_count;
    int64_t distance;  // from its first byte to where it branches or jumps
    struct effect effects[MAX_EFFECTS];
};

static inline void add_effect(struct instruction *to, enum effect_kind kind,
                              enum frame_register reg, enum frame_register base, int64_t offset) {
    if (reg != OTHER_REGISTER && to->effect_count < MAX_EFFECTS)
        to->effects[to->effect_count++] = (struct effect){kind, reg, base, offset};
}

static inline void add_clobber(struct instruction *to, enum frame_register reg) {
    add_effect(to, ASSIGNS, reg, OTHER_REGISTER, 0);
}

struct instruction decode_x86(const uint8_t *bytes, size_t size);
struct instruction decode_arm64(const uint8_t *bytes, size_t size);
