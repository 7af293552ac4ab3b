// Finds the branches in a function, by decoding it from end to end.
#include "code/api.h"
#include "code/instruction.h"

#ifdef __aarch64__
#define decode decode_arm64
#define SHORTEST 4
#else
#define decode decode_x86
#define SHORTEST 1
#endif

size_t pm_list_branches(const uint8_t *code, int32_t size, struct pm_branch *to, size_t room) {
    size_t count = 0;
    for (int32_t at = 0; at < size && count < room;) {
        struct instruction found = decode(code + at, (size_t)(size - at));
        int64_t target = at + found.distance;
        bool has_target = found.flow == FLOW_BRANCHES || found.flow == FLOW_JUMPS;
        at += found.size ? (int32_t)found.size : SHORTEST;
        if (found.flow == FLOW_GOES_ON || found.flow == FLOW_CALLS)
            continue;
        to[count++] = (struct pm_branch){
            .last_byte = at - 1,
            .target = has_target && target >= 0 && target < size ? (int32_t)target : -1,
            .goes_on = found.flow == FLOW_BRANCHES,
        };
    }
    return count;
}
