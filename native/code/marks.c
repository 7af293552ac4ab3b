// Finds where a function branches and moves its stack pointer, by decoding it from end to end.
#include "code/api.h"
#include "code/instruction.h"

#ifdef __aarch64__
#define decode decode_arm64
#define SHORTEST 4
#else
#define decode decode_x86
#define SHORTEST 1
#endif

#define LARGEST_RISE (1 << 24)

static int32_t rise_of(const struct instruction *instruction) {
    int64_t rise = 0;
    for (unsigned i = 0; i < instruction->effect_count; i++) {
        struct effect effect = instruction->effects[i];
        if (effect.reg != STACK_POINTER || effect.kind == STORES)
            continue;
        if (effect.kind == LOADS || effect.base != STACK_POINTER || effect.offset < -LARGEST_RISE ||
            effect.offset > LARGEST_RISE)
            return PM_UNKNOWN_RISE;
        rise += effect.offset;
    }
    return (int32_t)rise;
}

size_t pm_list_marks(const uint8_t *code, int32_t size, struct pm_mark *to, size_t room) {
    size_t count = 0;
    for (int32_t at = 0; at < size && count < room;) {
        struct instruction found = decode(code + at, (size_t)(size - at));
        int64_t target = at + found.distance;
        bool has_target = found.flow == FLOW_BRANCHES || found.flow == FLOW_JUMPS;
        if (!has_target || target < 0 || target >= size)
            target = has_target || found.flow == FLOW_RETURNS ? PM_LEAVES : PM_NO_TARGET;
        int32_t rise = found.flow == FLOW_GOES_ON ? rise_of(&found) : 0;
        at += found.size ? (int32_t)found.size : SHORTEST;
        if (found.flow == FLOW_CALLS || (found.flow == FLOW_GOES_ON && !rise))
            continue;
        to[count++] = (struct pm_mark){
            .last_byte = at - 1,
            .target = (int32_t)target,
            .goes_on = found.flow == FLOW_BRANCHES || found.flow == FLOW_GOES_ON,
            .rise = rise,
        };
    }
    return count;
}
