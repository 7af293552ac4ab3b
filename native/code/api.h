// What Python calls in code/, which decodes machine instructions.
#pragma once

#include <stddef.h>
#include <stdint.h>

// An instruction that may lead elsewhere than to the next one. Calls are not among them.
struct pm_branch {
    int32_t last_byte;
    int32_t target;   // or -1, if that is not known or is outside the code
    int32_t goes_on;  // whether it may lead to the next one too
};

// Lists those in some of this machine's code, which holds no data, up to the room for them.
size_t pm_list_branches(const uint8_t *code, int32_t size, struct pm_branch *to, size_t room);
